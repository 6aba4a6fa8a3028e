"""Times one guided plan at batch 1, from NumPy observation to NumPy action, on each runtime in turn.

python benchmarks/latency.py RUN [RUN ...]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from cfg_policy import Controller, Policy

ROUNDS, CALLS = 20, 20


def observation_for(policy: Policy) -> dict[str, Any]:
    rng, observation = np.random.default_rng(0), {}
    for item in policy.spec.inputs:
        values = rng.integers(256, size=item.source_shape, dtype=np.uint8)
        others = {"image": values, "text": "go", "label": np.array(item.classes[:1])}
        is_whole = item.kind == "depth" and item.integer
        key = item.name if item.is_goal else item.selector.key
        observation[key] = others.get(item.kind, values if is_whole else values / 255)
    return observation


def median_times(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """In milliseconds. The calls take turns, so that a busy moment falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            for _ in range(CALLS):
                start = time.perf_counter()
                call()
                times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(taken[CALLS:]) for name, taken in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    for run in arguments.runs:
        policy = Policy.load(run)
        make = partial(Controller, policy, device=arguments.device, lead=0)
        controllers = {
            "guided plan, eager": make(guidance=2, replan_every=1, runtime="eager"),
            "guided plan": make(guidance=2, replan_every=1),
            "unguided plan": make(guidance=1, replan_every=1),
            "tick that does not plan": make(guidance=2, replan_every=policy.spec.horizon),
        }
        observation = observation_for(policy)
        times = median_times({name: partial(c.act, observation) for name, c in controllers.items()})
        size = sum(weight.numel() for weight in policy.network.parameters())
        device = controllers["guided plan"].policy.device
        print(f"{run}: {size / 1e6:.2f}M parameters, {policy.control.steps} steps, {device}")
        print(f"  with {torch.get_num_threads()} threads")
        for name, taken in times.items():
            print(f"  {name:25}{taken:8.3f} ms {times['guided plan, eager'] / taken:8.1f}x")


if __name__ == "__main__":
    main()
