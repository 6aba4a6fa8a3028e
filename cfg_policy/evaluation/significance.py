"""Whether a difference is real. Training seeds and episodes are both random, and neither is counted twice."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from cfg_policy.evaluation.results import Z, wilson_interval

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    p: float = 1.0  # of a mean this far from zero, if the true one is zero


def _spread(values: np.ndarray) -> tuple[float, int]:
    """The variance of their mean, and its degrees of freedom."""
    return (float(values.var(ddof=1)) / len(values), len(values) - 1) if len(values) > 1 else (0.0, 1)


def _estimate(mean: float, spreads: Sequence[tuple[float, int]]) -> Estimate:
    """Student's t, with Satterthwaite's degrees of freedom."""
    if not (variance := sum(part for part, _ in spreads)):
        return Estimate(mean, mean, mean, float(mean == 0))
    student = stats.t(variance**2 / sum(part**2 / freedom for part, freedom in spreads))
    error = math.sqrt(variance)
    radius = float(student.ppf((1 + CONFIDENCE) / 2)) * error
    return Estimate(mean, mean - radius, mean + radius, float(2 * student.sf(abs(mean) / error)))


def mean_of(outcomes: np.ndarray, is_rate: bool = False) -> Estimate:
    """outcomes (training seeds, episodes). A rate gets Wilson's interval, for the trials that it is worth."""
    mean, episodes = float(outcomes.mean()), outcomes.shape[1]
    estimate = _estimate(mean, [_spread(outcomes.mean(0)), _spread(outcomes.mean(1))])
    if not is_rate:
        return estimate
    radius = estimate.high - mean
    trials = (
        min(outcomes.size, mean * (1 - mean) * (Z / radius) ** 2)
        if radius and len(outcomes) > 1
        else episodes
    )
    return Estimate(mean, *wilson_interval(mean * trials, trials))


def difference_of(new: np.ndarray, old: np.ndarray, paired: bool, is_rate: bool = False) -> Estimate:
    """new - old, of outcomes (training seeds, episodes). If `paired`, their columns are the same episodes."""
    per_episode = [new.mean(0) - old.mean(0)] if paired else [new.mean(0), old.mean(0)]
    spreads = [_spread(values) for values in (*per_episode, new.mean(1), old.mean(1))]
    estimate = _estimate(float(new.mean() - old.mean()), spreads)
    # With few episodes the variance can vanish by luck. No permutation test could then be surer than this.
    counts = new.shape[1], old.shape[1]
    surest = (
        2.0 ** (1 - int(np.count_nonzero(per_episode[0])))
        if paired
        else 2 / math.comb(sum(counts), counts[0])
    )
    if is_rate and estimate.low == estimate.high:  # so many episodes could still hide this share of others
        _, unseen = wilson_interval(0, min(counts))
        estimate = Estimate(
            estimate.mean, max(-1, estimate.low - unseen), min(1, estimate.high + unseen), estimate.p
        )
    return estimate._replace(p=min(1.0, max(estimate.p, surest)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that all comparisons together keep the confidence level."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()
