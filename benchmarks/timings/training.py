"""Training steps, inside Lightning's Trainer, and their batches."""

import itertools
import json
import os
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import lightning
import numpy as np
from measuring import SAME_SIZE, SENSORS, Peer, made_up, matrix_rates, mean_time, ms, operations, table

from cfg_policy import DemoDataModule, PolicyModule
from cfg_policy.training.optimizer import build_optimizer, has_bf16


class Clock(lightning.Callback):
    def __init__(self):
        self.times = []

    def on_train_batch_end(self, *_):
        self.times.append(time.perf_counter())


def step_time(data, steps):
    clock, precision = Clock(), "bf16-mixed" if has_bf16("cpu") else "32-true"
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", precision=precision, max_steps=3 + steps, callbacks=[clock], **quiet
    )
    trainer.fit(PolicyModule(data.policy), data)
    return 1e3 * np.mean(np.diff(clock.times[2:]))


def step_work(data):
    """Operations in the network's products, and in Muon's."""
    module = PolicyModule(data.policy)
    network = operations(lambda: module.losses(data.batch(0))["loss"].backward())
    return network, operations(build_optimizer(data.policy.network, module.settings).step)


def same_training(arguments):
    peer, rows = Peer(arguments.peer), []
    for batch in (64, 256, 1024):
        data = made_up(batch_size=batch, **SAME_SIZE)
        variants = [{"batch": batch, "bf16": has_bf16("cpu"), "compiled": value} for value in (False, True)]
        variants.append({"batch": batch})
        own, other = peer.race(partial(step_time, data, 8), "train", variants, seconds=1)
        floor = 1e3 * sum(step_work(data)) / matrix_rates()[1]
        rows.append((f"Batch {batch:,}", f"{ms(own)} ({ms(floor)})", ms(other), f"{other / own:.1f}x"))
    return table(["Training step of that U-Net", "Ours (floor)", "LeRobot", "Ratio"], rows)


def training(_):
    rows = []
    for sensors in SENSORS:
        data = made_up(sensors)
        turns = [(step_time(data, 8 if "224" in sensors else 40), matrix_rates()[1]) for _ in range(5)]
        taken, rate = map(statistics.median, zip(*turns, strict=True))
        (network, muon), possible = step_work(data), rate * taken / 1e3
        shares = (
            f"{(network + muon) / possible:.0%} of {rate / 1e9:,.0f} GFLOP/s",
            f"{network / possible:.0%}",
        )
        waiting = mean_time(partial(data.batch, 0), 0.2) / taken
        rows.append((f"{sensors}, batch {data.batch_size:,}", ms(taken), *shares, f"{waiting:.1%}"))
    return table(
        ["Default network", "Step", "Matrix rate", "Without Muon's products", "Waiting for data"], rows
    )


def loading(arguments):
    peer, rows, numbers = Peer(arguments.peer), [], itertools.count()
    info = json.loads(Path(arguments.set, "meta/info.json").read_text())
    camera = next(key for key, feature in info["features"].items() if feature["dtype"] == "video")
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, CFG_POLICY_CACHE=scratch):
        # LeRobot decodes every camera that a set declares.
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
            start = time.perf_counter()
            data = DemoDataModule(
                arguments.set, {"inputs": ["observation.state", key][: 1 + bool(key)]}, batch
            )
            once = f"{time.perf_counter() - start:.1f} s for {len(data.windows):,} steps"
            variants = [
                {"root": str(root), "batch": batch, "camera": key, "workers": workers} for workers in (0, 2)
            ]
            ours = partial(mean_time, lambda data=data: data.batch(next(numbers)), 0.3)
            own, other = peer.race(ours, "load", variants)
            rows.append((f"{name}, {batch} windows", once, ms(own), ms(other), f"{other / own:.0f}x"))
    return table(["One batch", "Our preparation, once", "Ours", "LeRobot", "Ratio"], rows)
