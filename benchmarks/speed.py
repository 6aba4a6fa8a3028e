"""Times all that users call, beside LeRobot and the machine's limits, and writes docs/speed.md's tables.

python benchmarks/speed.py --peer LEROBOT_PYTHON --set LEROBOT_V3_SET --run PUSHT_RUN [--only SECTION ...]
"""

import argparse
import itertools
import json
import logging
import os
import re
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning
import numpy as np
import torch
from measuring import SENSORS, Peer, made_up, matrix_rates, mean_time, ms, reading, table, watch
from torch.utils.flop_counter import FlopCounterMode

from cfg_policy import Controller, DemoDataModule, Episode, PolicyModule, evaluate, write_demos
from cfg_policy.evaluation.latency import median_times, planning, typical_observation
from cfg_policy.training.optimizer import build_optimizer, has_bf16

SAME_SIZE = {"backbone": "unet", "width": 448}  # as LeRobot's U-Net with down_dims 64, 128, 256
COMMAND = [sys.executable, "-m", "cfg_policy"]


def size(module):
    return sum(weight.numel() for weight in module.parameters())


def operations(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def training_step(data):
    module, numbers = PolicyModule(data.policy), itertools.count()
    optimizer = build_optimizer(data.policy.network, module.settings)

    def step():
        with torch.autocast("cpu", torch.bfloat16, has_bf16("cpu")):
            loss = module.losses(data.batch(next(numbers)))["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, optimizer


def same_work(arguments):
    peer, rows = Peer(arguments.peer), []
    data = made_up(batch_size=512, **SAME_SIZE)
    for batch, variants in [
        (1, [{}, {"compiled": True}]),
        (64, [{}, {"bf16": True}, {"bf16": True, "compiled": True}]),
    ]:
        ours = planning(data.policy, guidance=2, num_envs=batch, device="cpu")
        rows.append(
            (
                f"Plan at batch {batch}: ours guided, theirs not",
                *peer.race(ours, "plan", [{"batch": batch} | v for v in variants]),
            )
        )
    variants = [{"batch": 512, "bf16": has_bf16("cpu"), "compiled": compiled} for compiled in (False, True)]
    rows.append(("Training step of 512 samples", *peer.race(training_step(data)[0], "train", variants, 1)))
    header = [f"U-Net of {size(data.policy) / 1e6:.1f}M parameters, 8 steps", "Ours", "LeRobot", "Ratio"]
    return table(header, [(name, ms(own), ms(other), f"{other / own:.1f}x") for name, own, other in rows])


def loading(arguments):
    peer, rows, numbers = Peer(arguments.peer), [], itertools.count()
    info = json.loads(Path(arguments.set, "meta/info.json").read_text())
    camera = next(key for key, feature in info["features"].items() if feature["dtype"] == "video")
    with tempfile.TemporaryDirectory() as scratch:  # LeRobot decodes every camera that a set declares
        blind = shutil.copytree(
            arguments.set,
            f"{scratch}/set",
            ignore=shutil.ignore_patterns("videos"),
            copy_function=shutil.copyfile,
        )
        info["features"] = {
            key: feature for key, feature in info["features"].items() if feature["dtype"] != "video"
        }
        Path(blind, "meta/info.json").write_text(json.dumps(info))
        for name, root, key, batch in [
            ("State", blind, None, 256),
            ("State and camera", arguments.set, camera, 64),
        ]:
            data = DemoDataModule(
                arguments.set, {"inputs": ["observation.state", key][: 1 + bool(key)]}, batch
            )
            variants = [
                {"root": str(root), "batch": batch, "camera": key, "workers": workers} for workers in (0, 2)
            ]
            own, other = peer.race(lambda data=data: data.batch(next(numbers)), "load", variants)
            rows.append((f"{name}, {batch} windows", ms(own), ms(other), f"{other / own:.0f}x"))
    return table(["One batch", "Ours", "LeRobot", "Ratio"], rows)


def plans(_):
    rate, rows = matrix_rates()[0], []
    cases = [(sensors, "gated") for sensors in SENSORS] + [
        ("state", name) for name in ("mlp", "unet", "transformer")
    ]
    for sensors, backbone in cases:
        policy = made_up(sensors, backbone=backbone).policy
        work = operations(planning(policy, guidance=2, runtime="eager", device="cpu"))
        cells = []
        for batch in (1, 64, 1024):
            calls = {"plan": planning(policy, guidance=2, num_envs=batch, device="cpu")}
            calls |= {"read": reading(size(policy.network.backbone))} if batch == 1 else {}
            times = median_times(calls, rounds=8 if batch == 1 else 1)
            floor = max(times.get("read", 0), 1e3 * batch * work / rate)
            cells.append(f"{ms(times['plan'])} ({ms(floor)})")
        rows.append((f"`{backbone}`, {sensors}", f"{size(policy) / 1e6:.1f}M", *cells))
    return table(["Guided plan (floor)", "Parameters", "Batch 1", "Batch 64", "Batch 1,024"], rows)


def default_policy(_):
    policy = made_up().policy
    idle = Controller(policy, replan_every=16, device="cpu")
    seen = typical_observation(policy)
    calls = {scale: planning(policy, guidance=scale, device="cpu") for scale in (1, 2)}
    calls |= {
        "eager": planning(policy, guidance=2, runtime="eager", device="cpu"),
        "idle": partial(idle.act, seen),
    }
    times = median_times(calls | {"read": reading(size(policy.network.backbone))}, rounds=30)
    guided = times[2]
    rows = [("Guided plan", ms(guided), "")]
    names = {
        1: "Unguided plan",
        "read": "Reading the weights once per step",
        "eager": "Guided plan in eager PyTorch",
    }
    rows += [(name, ms(times[key]), f"{guided / times[key]:.2f}") for key, name in names.items()]
    return table(
        ["Default policy, state, batch 1", "Time", "Guided / this"],
        [*rows, ("A tick that does not plan", f"{1e3 * times['idle']:.0f} µs", "")],
    )


class Clock(lightning.Callback):
    def __init__(self):
        self.times = []

    def on_train_batch_end(self, *_):
        self.times.append(time.perf_counter())


def training(_):
    rows = []
    for sensors in SENSORS:
        data, clock = made_up(sensors), Clock()
        quiet = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        precision = "bf16-mixed" if has_bf16("cpu") else "32-true"
        steps = 12 if "224" in sensors else 50
        lightning.Trainer(
            accelerator="cpu", precision=precision, max_steps=steps, callbacks=[clock], **quiet
        ).fit(PolicyModule(data.policy), data)
        seconds, rate = np.median(np.diff(clock.times[3:])), matrix_rates()[1]
        step, optimizer = training_step(data)
        everything, optimizer.step = operations(step), lambda: None
        waiting = mean_time(partial(data.batch, 0), 0.2) / 1e3
        shares = (f"{work / seconds / rate:.0%}" for work in (everything, operations(step)))
        rows.append(
            (f"{sensors}, batch {data.batch_size}", ms(1e3 * seconds), *shares, f"{waiting / seconds:.1%}")
        )
    return table(
        [
            "Training step",
            "Time",
            f"Share of {rate / 1e9:.0f} GFLOP/s",
            "Without Muon's products",
            "Waiting for data",
        ],
        rows,
    )


def rollouts(arguments):
    rows = []
    for episodes in (500, 2000):
        start = time.perf_counter()
        result = evaluate(arguments.run, "gym_pusht/PushT-v0", episodes, device="cpu")
        ours, steps = time.perf_counter() - start, sum(episode.length for episode in result.per_episode)
        # The same starts and actions, since a step costs more where bodies touch.
        controller, env, bare, counted = (
            Controller(arguments.run),
            gym.make("gym_pusht/PushT-v0", disable_env_checker=True),
            0,
            0,
        )
        for seed in range(100):
            (seen, _), actions, done = env.reset(seed=seed), [], False
            controller.reset(seed)
            while not done:
                actions.append(controller.act(seen))
                seen, _, *ends, _ = env.step(actions[-1])
                done = any(ends)
            start = time.perf_counter()
            env.reset(seed=seed)
            for action in actions:
                env.step(action)
            bare, counted = bare + time.perf_counter() - start, counted + len(actions)
        bare *= steps / counted
        rows.append((f"{episodes:,} episodes", f"{ours:.1f} s", f"{bare:.1f} s", f"{bare / ours:.2f}x"))
    return table(["Push-T", "`evaluate`", "Bare steps in one process", "Ratio"], rows)


def start_up(arguments):
    act = "import sys; from cfg_policy import Controller; Controller(sys.argv[1]).act([3.0] * 5)"
    commands = {
        "`import torch`": [sys.executable, "-c", "import torch"],
        "A new process's first action": [sys.executable, "-c", act, arguments.run],
    }
    names = ["", "inspect", "record", "train", "eval", "compare", "improve", "serve", "export"]
    commands |= {f"`{name} --help`".replace("` ", "`"): [*COMMAND, *name.split(), "--help"] for name in names}
    turns = [{name: watch(command) for name, command in commands.items()} for _ in range(4)][1:]
    rows = [(name, *np.median([turn[name] for turn in turns], axis=0)) for name in commands]
    return table(
        ["Start-up", "Time", "Private memory"], [(name, f"{s:.2f} s", f"{mb:.0f} MB") for name, s, mb in rows]
    )


def scaling(_):
    def episodes(count):
        rng = np.random.default_rng(0)
        for _ in range(count):
            state = rng.normal(size=(125, 5)).cumsum(0)
            frames = np.broadcast_to(
                rng.integers(256, size=(125, 1, 96, 3), dtype=np.uint8), (125, 96, 96, 3)
            )
            yield Episode({"state": state, "img": frames}, state[:, :2] + 1)

    rows = []
    for count in (205, 2050):
        with tempfile.TemporaryDirectory() as scratch:
            path = write_demos(f"{scratch}/set", episodes(count))
            train = [
                *COMMAND,
                "train",
                "--demos",
                path,
                "--steps=10",
                "--overwrite",
                "--out=run",
                "--validation=0.001",
            ]
            home = {"CFG_POLICY_CACHE": scratch, "WANDB_MODE": "disabled"}
            (cold, peak), (warm, _) = (watch(train, cwd=scratch, env=os.environ | home) for _ in range(2))
            rows.append((f"{125 * count:,}", f"{cold:.0f} s", f"{warm:.0f} s", f"{peak:.0f} MB"))
    return table(["96x96 frames", "`train --steps 10`", "Again, with the cache", "Peak private memory"], rows)


SECTIONS = [same_work, loading, default_policy, plans, training, rollouts, start_up, scaling]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="The Python of an environment with lerobot[dataset,diffusion].")
    parser.add_argument("--set", help="A LeRobot v3.0 set with a 4:3 camera.")
    parser.add_argument("--run", help="A run of the pusht recipe.")
    parser.add_argument("--only", nargs="+", choices=[section.__name__ for section in SECTIONS])
    arguments, page = parser.parse_args(), Path(__file__).parents[1] / "docs/speed.md"
    for name in ("cfg_policy", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for section in SECTIONS:
        if section.__name__ in (arguments.only or [section.__name__]):
            print(found := section(arguments), end="\n\n", flush=True)
            mark = f"<!-- {section.__name__} -->\n"
            page.write_text(re.sub(rf"{mark}(\|.*\n)*", f"{mark}{found}\n", page.read_text()))
