"""Demonstrations in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np

from cfg_policy.errors import CfgPolicyError

ACTION = "action"


@dataclass
class Episode:
    """Row t of each array holds what was seen at step t, the action then taken, and its reward.

    `labels` has one number or string each for the whole episode, such as its success.
    """

    observations: Mapping[str, Any]
    actions: Any
    rewards: Any = None
    labels: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.actions)


@dataclass
class Demos(Sequence[Episode]):
    """Episodes, and what is known about all of them."""

    episodes: list[Episode] = field(repr=False)
    column_names: dict[str, list[str]] = field(default_factory=dict)  # by key; the actions' under "action"
    control_period: float | None = None  # seconds per step

    def __len__(self) -> int:
        return len(self.episodes)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> "Demos": ...
    def __getitem__(self, index: int | slice) -> "Episode | Demos":
        if isinstance(index, slice):
            return Demos(self.episodes[index], self.column_names, self.control_period)
        return self.episodes[index]


def join(sets: Sequence[Demos]) -> Demos:
    """Several sets as one. They must agree wherever they state a rate or column names."""
    periods = {demos.control_period for demos in sets} - {None}
    if len(periods) > 1:
        raise CfgPolicyError(f"The sets were recorded with different control periods: {periods} seconds.")
    names: dict[str, list[str]] = {}
    for demos in sets:
        for key, columns in demos.column_names.items():
            if names.setdefault(key, columns) != columns:
                raise CfgPolicyError(
                    f"The sets name the columns of '{key}' as {names[key]} and as {columns}."
                )
    return Demos([episode for demos in sets for episode in demos], names, next(iter(periods), None))


def read_key(episode: Episode, key: str, number: int) -> np.ndarray:
    """An observation or a label of episode `number`, as (steps, ...)."""
    if key in episode.observations:
        return per_step(episode.observations[key], key, episode, number)
    if key in episode.labels:
        return np.repeat(np.asarray(episode.labels[key])[None], len(episode), axis=0)
    keys = [*episode.observations, *episode.labels]
    raise CfgPolicyError(f"Episode {number} has no key '{key}'. Its keys are {keys}.")


def read_actions(episode: Episode, number: int) -> np.ndarray:
    """-> (steps, action)."""
    if not isinstance(episode, Episode):
        raise CfgPolicyError(f"Episode {number} is a {type(episode).__name__}, not a cfg_policy.Episode.")
    actions = _array(episode.actions, ACTION, number)
    if actions.ndim not in (1, 2) or not actions.size or actions.dtype.kind not in "biuf":
        raise CfgPolicyError(
            f"The actions of episode {number} must be numbers of shape (steps, columns), with at least one "
            f"step, not {actions.dtype} of shape {actions.shape}."
        )
    return actions.reshape(len(actions), -1)


def per_step(values: Any, key: str, episode: Episode, number: int) -> np.ndarray:
    array = _array(values, key, number)
    if array.shape[:1] != (len(episode),):
        raise CfgPolicyError(
            f"Episode {number} has {len(episode)} actions, but its '{key}' has shape {array.shape}. "
            "Every key needs one row per action."
        )
    return array


def _array(values: Any, key: str, number: int) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise CfgPolicyError(f"The rows of '{key}' in episode {number} differ in shape.") from error
