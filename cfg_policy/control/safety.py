"""Checks between a policy and a real robot, against what the demonstrations did."""

import statistics
from collections.abc import Sequence

import numpy as np
import torch

from cfg_policy.errors import CfgPolicyError
from cfg_policy.log import log
from cfg_policy.policy.actions import difference
from cfg_policy.policy.description import Demonstrated
from cfg_policy.policy.rotations import TURN, nearest
from cfg_policy.spec import Input, Spec

FAR, DRIFTED = 1.0, 0.1  # outside a column's demonstrated range, in widths of that range
RATE_FAR, RATE_DRIFTED = 1.5, 1.1  # ratios of tick rates
TICKS_TIMED, STALE_TICKS = 10, 5


class RangeCheck:
    def __init__(self, inputs: Sequence[Input], demonstrated: Demonstrated) -> None:
        self.ranges = []
        self.warned = False
        for place, item in enumerate(inputs):
            if item.name in demonstrated.ranges:
                low, high = np.array(demonstrated.ranges[item.name])
                # A joint that hardly moved may sit a little elsewhere today.
                width = np.maximum(high - low, np.maximum(0.05 * (high - low).max(), 0.02 * np.abs(high)))
                for form, columns in item.rotations:
                    if form.startswith("quaternion"):  # either sign is right
                        low[list(columns)], high[list(columns)], width[list(columns)] = -1, 1, 2
                self.ranges.append((place, item, low, high, np.where(width > 0, width, 1)))

    def __call__(self, frames: list[np.ndarray], is_first: bool) -> None:
        """Per input (1, *shape). Only a first observation is refused: later, stopping is no safer."""
        self.warned &= not is_first
        for place, item, low, high, width in self.ranges:
            values = frames[place][0]
            outside = np.maximum(low - values, values - high) / width
            if outside[column := outside.argmax()] <= DRIFTED:
                continue
            name = item.column_names[column] if item.column_names else f"column {column}"
            finding = (
                f"'{item.name}' has {values[column]:.4g} in {name}, where the demonstrations "
                f"ran from {low[column]:.4g} to {high[column]:.4g}."
            )
            if is_first and outside[column] > FAR:
                raise CfgPolicyError(
                    f"{finding} Check the units and the order of the joints, or pass check_range=False."
                )
            if not self.warned:
                log.warning(f"Warning: {finding}")
                self.warned = True


class RateCheck:
    def __init__(self, period: float | None, patience: float) -> None:
        self.period, self.patience = period, patience
        self.intervals: list[float] = []
        self.latest, self.usual, self.warned = 0.0, period, False

    def start(self, now: float) -> None:
        self.latest, self.intervals = now, []

    def __call__(self, now: float) -> None:
        gap, self.latest = now - self.latest, now
        if self.usual is not None and gap > max(self.patience, STALE_TICKS * self.usual):
            raise CfgPolicyError(
                f"act was not called for {gap:.3g} s, so the history and the plan are stale."
            )
        self.intervals.append(gap)
        self.usual = self.usual or gap
        if len(self.intervals) < TICKS_TIMED:
            return
        taken, self.intervals = max(1e-9, statistics.median(self.intervals)), []
        self.usual = taken
        if self.period is None:
            return
        ratio = max(taken / self.period, self.period / taken)
        finding = (
            f"act is called at {1 / taken:.3g} Hz, but the demonstrations ran at {1 / self.period:.3g} Hz."
        )
        if ratio > RATE_FAR:
            raise CfgPolicyError(f"{finding} Pace the loop to match, or pass check_rate=False.")
        if ratio > RATE_DRIFTED and not self.warned:
            log.warning(f"Warning: {finding}")
            self.warned = True


def limit_step(command: np.ndarray, last: np.ndarray, largest: np.ndarray, spec: Spec) -> np.ndarray:
    """`command` (action,) itself, or a new one that is no further from `last` than `largest`."""
    change = difference(command, last, spec)
    if not (too_far := np.abs(change) > largest).any():
        return command
    limited = np.where(too_far, last + change.clip(-largest, largest), command)
    for form, places in spec.action_rotations:
        if too_far[columns := list(places)].any():
            share = (largest[columns] / np.maximum(np.abs(change[columns]), 1e-12))[too_far[columns]].min()
            turned = torch.from_numpy(last[columns] + share * change[columns])
            reference = last[columns]
            if form in TURN:  # the middle of the turn in which angles are written: 0, or 180 degrees
                reference = np.round((last + command)[columns] / TURN[form]) * TURN[form] / 2
            limited[columns] = nearest(turned, torch.from_numpy(reference), form).numpy()
    return limited
