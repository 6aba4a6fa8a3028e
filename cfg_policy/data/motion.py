"""When the commands of an episode move the robot, whatever their units."""

from collections.abc import Sequence

import numpy as np

STILL = 0.01  # of a column's range


def tolerances(episodes: Sequence[np.ndarray]) -> np.ndarray:
    """Episodes (steps, columns) -> per column, the largest change that is no motion.

    A column that changes as much in one step as it ever does holds only noise, and never counts.
    """
    values = np.concatenate(episodes, dtype=float)
    changes = np.concatenate([np.diff(episode.astype(float), axis=0) for episode in episodes])
    is_noise = np.square(changes).sum(0) > max(1, len(changes)) * values.var(0)
    return np.where(is_noise, np.inf, STILL * np.ptp(values, axis=0))


def leading_stillness(values: np.ndarray, is_motion: Sequence[bool], tolerance: np.ndarray) -> int:
    """How many rows of (steps, columns) pass before a position leaves its start, or a velocity zero."""
    moved = (np.abs(values - np.where(is_motion, 0.0, values[0])) > tolerance).any(1)
    return int(moved.argmax()) if moved.any() else len(values)


def pauses(values: np.ndarray, length: int, tolerance: np.ndarray) -> np.ndarray:
    """For each run of `length` rows of (steps, columns), whether nothing changes in it."""
    if len(values) < length:
        return np.zeros(0, dtype=bool)
    runs = np.lib.stride_tricks.sliding_window_view(values.astype(float), length, axis=0)
    return (np.ptp(runs, axis=-1) <= tolerance).all(1)
