"""Whole evaluations and commands."""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from measuring import table, watch

from cfg_policy import Controller, Episode, evaluate, write_demos
from cfg_policy.cli.main import COMMANDS
from cfg_policy.evaluation import workers

COMMAND, PUSHT = [sys.executable, "-m", "cfg_policy"], "gym_pusht/PushT-v0"


def bare_stepping(run):
    """A call that gives the seconds per step. It replays a policy, as contacts make a step slower."""
    controller, env = Controller(run), gym.make(f"gym_pusht:{PUSHT}", disable_env_checker=True)
    episodes = [[] for _ in range(100)]
    for seed, actions in enumerate(episodes):
        (seen, _), ends = env.reset(seed=seed), []
        controller.reset(seed)
        while not any(ends):
            actions.append(controller.act(seen))
            seen, _, *ends, _ = env.step(actions[-1])

    def replay():
        start = time.perf_counter()
        for seed, actions in enumerate(episodes):
            env.reset(seed=seed)
            for action in actions:
                env.step(action)
        return (time.perf_counter() - start) / sum(map(len, episodes))

    return replay


def rollouts(arguments):
    per_step, rows = bare_stepping(arguments.run), []
    for episodes in (100, 500, 2000):
        workers._worker.cache_clear()  # so that each row pays for starting one
        before, start = per_step(), time.perf_counter()
        result = evaluate(arguments.run, PUSHT, episodes, device="cpu")
        called, between = time.perf_counter() - start, per_step()
        command, _ = watch(
            [*COMMAND, "eval", arguments.run, f"--episodes={episodes}", "--device=cpu"], every=0.1
        )
        bare = np.median([before, between, per_step()]) * sum(
            episode.length for episode in result.per_episode
        )
        ours = (f"{seconds:.1f} s ({bare / seconds:.2f}x)" for seconds in (called, command))
        rows.append((f"{episodes:,} episodes", f"{bare:.1f} s", *ours))
    return table(["Push-T", "Bare steps in one process", "`evaluate`", "`cfg-policy eval`"], rows)


def start_up(arguments):
    run, rows = str(Path(arguments.run).resolve()), []
    act = "import sys; from cfg_policy import Controller; Controller(sys.argv[1]).act([3.0] * 5)"
    with tempfile.TemporaryDirectory() as scratch:
        timed = partial(watch, cwd=scratch)

        def with_empty_cache(command):
            return timed(command, env=os.environ | {"CFG_POLICY_CACHE": tempfile.mkdtemp(dir=scratch)})

        calls = {
            "`import torch`": partial(timed, [sys.executable, "-c", "import torch"]),
            "A new process's first action": partial(timed, [sys.executable, "-c", act, run]),
            "The same, compiling its graph": partial(with_empty_cache, [sys.executable, "-c", act, run]),
            "`--help`": partial(timed, [*COMMAND, "--help"]),
            "A command's `--help`, at worst": lambda: max(timed([*COMMAND, c, "--help"]) for c in COMMANDS),
        }
        for name, words in {
            "`record` of 10 episodes": ["record", "--out=set", "--episodes=10", "--overwrite"],
            "`inspect` of those": ["inspect", "set"],
            "`train` on them for one step": ["train", "--demos=set", "--steps=1"],
            "`eval` of one episode": ["eval", run, "--episodes=1"],
            "`compare`": ["compare", run, run],
            "`export`": ["export", run, "--out=policy.onnx"],
        }.items():
            calls[name] = partial(timed, [*COMMAND, *words])
        turns = [[call() for call in calls.values()] for _ in range(4)][1:]
    for name, (seconds, megabytes) in zip(calls, np.median(turns, axis=0), strict=True):
        rows.append((name, f"{seconds:.2f} s", f"{megabytes:.0f} MB"))
    return table(["Whole process", "Time", "Peak private memory"], rows)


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
            train = [*COMMAND, "train", f"--demos={path}", "--steps=10", "--validation=0.001"]
            home = {"CFG_POLICY_CACHE": scratch, "WANDB_MODE": "disabled"}
            (cold, peak), (warm, _) = (watch(train, cwd=scratch, env=os.environ | home) for _ in range(2))
            rows.append((f"{125 * count:,}", f"{cold:.0f} s", f"{warm:.0f} s", f"{peak:.0f} MB"))
    return table(["96x96 frames", "`train --steps 10`", "Again, with the cache", "Peak private memory"], rows)
