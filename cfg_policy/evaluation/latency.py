"""Times plans, from NumPy observation to NumPy action."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from cfg_policy.control.controller import Controller, PolicyLike
from cfg_policy.policy.description import Description


def typical_observation(policy: Description, batch: int | None = None) -> dict[str, np.ndarray]:
    """Of the recorded shapes, with vectors in the middle of their ranges."""
    rng, observation = np.random.default_rng(0), {}
    for item in policy.spec.sensed():
        if item.is_camera:
            pixels = rng.integers(256, size=item.source_shape, dtype=np.uint8)
            value = pixels if item.kind == "image" or item.integer else pixels.astype(np.float32)
        elif item.kind == "vector":
            value = np.mean(policy.demonstrated.ranges[item.name], axis=0)
        else:
            value = np.array([*item.classes, "go"][0])
        observation[item.name] = value if batch is None else np.repeat(value[None], batch, axis=0)
    return observation


def planning(policy: PolicyLike, **options: Any) -> Callable[[], Any]:
    """A call that makes one plan."""
    controller = Controller(policy, replan_every=1, **options)
    return partial(controller.act, typical_observation(controller.policy, controller.num_envs))


def median_times(
    calls: Mapping[str, Callable[[], Any]], rounds: int = 8, seconds: float = 0.03
) -> dict[str, float]:
    """In milliseconds. The calls take turns of `seconds`, so that a busy moment falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(1 + rounds):
        for name, call in calls.items():
            end = time.perf_counter() + seconds
            while (start := time.perf_counter()) < end:
                call()
                if turn:  # the first warms up
                    times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(taken) for name, taken in times.items()}
