"""What the benchmarks share: made-up data, the peer's process, the machine's limits and peak memory."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from cfg_policy import DemoDataModule, Episode
from cfg_policy.evaluation.latency import median_times
from cfg_policy.training.memory import LARGEST_KEPT_BLOCK, MOST_KEPT
from cfg_policy.training.optimizer import has_bf16

SAME_SIZE = {"backbone": "unet", "width": 448}  # as LeRobot's U-Net with down_dims 64, 128, 256
# Our training tells glibc this by itself. The peer gets it too.
KEEP_FREED_MEMORY = {
    "MALLOC_TRIM_THRESHOLD_": str(MOST_KEPT),
    "MALLOC_MMAP_THRESHOLD_": str(LARGEST_KEPT_BLOCK),
}
SENSORS = {
    "state": {},
    "one 96x96 camera": {"front": (96, 96, 3)},
    "two 224x224 cameras": {"front": (224, 224, 3), "wrist": (224, 224, 3)},
}


def made_up(sensors="state", batch_size=None, steps=300, **settings):
    """A data module, and so an untrained policy: the weights' values change no timing."""
    rng = np.random.default_rng(0)
    frames = {
        key: rng.integers(256, size=(steps, *shape), dtype=np.uint8)
        for key, shape in SENSORS[sensors].items()
    }
    episode = Episode({"state": rng.normal(size=(steps, 5))} | frames, rng.normal(size=(steps, 2)))
    return DemoDataModule([episode], {"image_size": 224} | settings, batch_size)


def size(module):
    return sum(weight.numel() for weight in module.parameters())


def operations(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def mean_time(call, seconds):
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        call()
        calls += 1
    return 1e3 * (time.perf_counter() - start) / calls


class Peer:
    def __init__(self, python):
        script = Path(__file__).with_name("peer.py")
        self.process = subprocess.Popen(
            [python, script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | KEEP_FREED_MEMORY,
        )

    def ask(self, order):
        print(json.dumps(order), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def race(self, ours, task, variants, seconds=0.5):
        """The milliseconds that `ours` gives and the peer's, from the turns of its closest variant."""
        ours()
        pairs = []
        for variant in variants:
            self.ask([task, variant])
            pairs.append(np.median([(ours(), self.ask(seconds)) for _ in range(5)], axis=0))
            print(f"Ours and LeRobot, {task}, {variant}: {pairs[-1]}", file=sys.stderr)
        return min(pairs, key=lambda pair: pair[1] / pair[0])


def matrix_rates():
    """Operations per second in float32, and in the type that training uses."""
    types = [torch.float32, torch.bfloat16 if has_bf16("cpu") else torch.float32]
    squares = [torch.randn(1024, 1024).to(kind) for kind in types]
    times = median_times({str(place): lambda a=a: a @ a for place, a in enumerate(squares)}, seconds=0.1)
    return [2 * 1024**3 / (milliseconds / 1e3) for milliseconds in times.values()]


def reading(count):
    """A call that reads so many float32 weights once, with one thread, as a small plan does."""
    weights, vector = torch.randn(count // 256, 256), torch.randn(256)

    def read():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        for _ in range(8):
            weights @ vector
        torch.set_num_threads(threads)

    return read


def watch(command, every=0.01, **options):
    """Seconds, and peak private memory in MB. Pages of mapped files do not count: they can be dropped."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
            time.sleep(every)
    assert process.returncode == 0, command
    return time.perf_counter() - start, peak / 1e6


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def ms(value):
    return f"{value:.3g} ms" if value < 1000 else f"{value / 1e3:.3g} s"
