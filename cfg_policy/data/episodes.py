"""Demonstrations, whatever format they came from."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, overload

import numpy as np

from cfg_policy.data.columns import Column, Columns, InMemory
from cfg_policy.errors import CfgPolicyError
from cfg_policy.spec import ACTION, flatten

REWARD, TASK, SUCCESS = "reward", "task", "success"


@dataclass
class Episode:
    """Row t of each array holds what was seen at step t, the action then taken, and its reward.

    `labels` has one number or string each for the whole episode, such as its success.
    """

    observations: Mapping[str, Any]
    actions: Any
    rewards: Any = None
    labels: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    weight: float = 1.0  # how often its steps are drawn in training, relative to others
    number: int = 0  # as recorded
    origin: str = ""  # the set that it belongs to, among several
    digest: str = ""  # of its actions as recorded, so that copies and views of it are recognised
    recorded: "Episode | None" = field(default=None, repr=False)  # before a view shifted or cut it
    steps: range | None = None  # those of the recording that a view kept

    def __len__(self) -> int:
        return len(self.actions)

    def has(self, key: str) -> bool:
        return key in self.observations or key in self.labels

    @property
    def name(self) -> str:
        return f"episode {self.number}" + (f" of {self.origin}" if self.origin else "")


@dataclass
class Demos(Sequence[Episode]):
    """Episodes, and what is known about all of them."""

    episodes: list[Episode] = field(repr=False)
    column_names: dict[str, list[str]] = field(default_factory=dict)  # by key; the actions' under "action"
    control_period: float | None = None  # seconds per step
    format: str = "memory"
    extras: frozenset[str] = frozenset()  # keys that the format itself sets apart from the sensors
    splits: dict[str, list[int]] = field(default_factory=dict)  # episode numbers, by name
    notes: list[str] = field(default_factory=list)  # what the reader found amiss
    faults: dict[str, str] = field(default_factory=dict)  # by key: what stops a run that uses it
    broken: dict[int, str] = field(default_factory=dict)  # why an episode, by number, cannot be read
    poses: frozenset[str] = frozenset()  # sensors whose later values were taken as the actions

    def __len__(self) -> int:
        return len(self.episodes)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> "Demos": ...
    def __getitem__(self, index: int | slice) -> "Episode | Demos":
        if isinstance(index, slice):
            return replace(self, episodes=self.episodes[index])
        return self.episodes[index]

    @property
    def observation_keys(self) -> list[str]:
        """Those of any episode."""
        return list(dict.fromkeys(key for episode in self for key in episode.observations))

    @property
    def label_keys(self) -> list[str]:
        return list(dict.fromkeys(key for episode in self for key in episode.labels))

    def require(self, key: str) -> None:
        if key in self.faults:
            raise CfgPolicyError(self.faults[key])

    def names_of(self, key: str, width: int) -> tuple[str, ...] | None:
        """A key's column names, unless they do not fit it."""
        self.require(key)
        names = self.column_names.get(key, ())
        return tuple(names) if len(names) == width else None


def as_demos(episodes: Iterable[Episode]) -> Demos:
    """Checked and numbered, and with flat keys as a store has them."""
    if not isinstance(episodes, Demos):
        episodes = Demos([checked(episode, number) for number, episode in enumerate(episodes)])
    if not episodes:
        raise CfgPolicyError("There are no episodes.")
    return episodes


def checked(episode: Episode, number: int) -> Episode:
    """With flat keys, and actions of shape (steps, action)."""
    if not isinstance(episode, Episode):
        raise CfgPolicyError(f"Episode {number} is a {type(episode).__name__}, not a cfg_policy.Episode.")
    episode = replace(episode, number=number)
    actions = _array(episode.actions, ACTION, episode)
    if actions.ndim not in (1, 2) or not actions.size or actions.dtype.kind not in "biuf":
        raise CfgPolicyError(
            f"The actions of {episode.name} must be numbers of shape (steps, columns), with at least one "
            f"step, not {actions.dtype} of shape {actions.shape}."
        )
    seen = episode.observations
    digest = hashlib.sha256(actions.astype(np.float32).tobytes()).hexdigest()[:16]
    return replace(
        episode,
        observations=seen if isinstance(seen, Columns) else flatten(seen),
        actions=actions.reshape(len(actions), -1),
        digest=episode.digest or digest,
    )


def join(sets: Mapping[str, Demos]) -> Demos:
    """Several sets, by name, as one. They must agree wherever they state a rate or column names."""
    if len(sets) == 1:
        return next(iter(sets.values()))
    periods = {name: demos.control_period for name, demos in sets.items() if demos.control_period}
    if periods and not math.isclose(min(periods.values()), max(periods.values()), rel_tol=0.02):
        stated = ", ".join(f"{period:.4g} s in {name}" for name, period in periods.items())
        raise CfgPolicyError(
            f"The sets were recorded with different control periods: {stated}. Give the faster ones a stride."
        )
    joined = Demos([], {}, next(iter(periods.values()), None), ", ".join(d.format for d in sets.values()))
    for name, demos in sets.items():
        for key, columns in demos.column_names.items():
            if (before := joined.column_names.setdefault(key, columns)) != columns:
                joined.faults[key] = f"The sets name the columns of '{key}' as {before} and as {columns}."
        joined.episodes += [replace(episode, origin=name) for episode in demos]
        joined.extras |= demos.extras
        joined.poses |= demos.poses
        joined.faults |= demos.faults
        joined.notes += demos.notes
        if name not in periods:
            joined.notes.append(
                f"{name} states no rate, and is taken to match. If not, set its control_period."
            )
    return joined


def column_of(episode: Episode, key: str) -> Column:
    """An observation or a label, with one row per step. Nothing is read from disk yet."""
    seen = episode.observations
    if isinstance(seen, Columns) and key in seen:
        return seen.lazy[key]
    if key in seen and isinstance(seen[key], Column) and len(seen[key]) == len(episode):
        return seen[key]
    if key in seen:
        values = per_step(seen[key], key, episode)
    elif key in episode.labels:
        label = np.asarray(episode.labels[key])
        values = np.broadcast_to(label, (len(episode), *label.shape))
    else:
        raise CfgPolicyError(
            f"There is no key '{key}' in {episode.name}. Its keys are {[*seen, *episode.labels]}."
        )
    return Column(InMemory(values), np.arange(len(values)))


def per_step(values: Any, key: str, episode: Episode) -> np.ndarray:
    array = _array(values, key, episode)
    if array.shape[:1] != (len(episode),):
        raise CfgPolicyError(
            f"There are {len(episode)} actions in {episode.name}, but its '{key}' has shape {array.shape}. "
            "Every key needs one row per action."
        )
    return array


def _array(values: Any, key: str, episode: Episode) -> np.ndarray:
    try:
        return np.asarray(values)
    except CfgPolicyError:
        raise
    except ValueError as error:
        raise CfgPolicyError(f"The rows of '{key}' in {episode.name} differ in shape.") from error


def listed(names: Sequence[object], most: int = 5) -> str:
    """'a, b, c and 7 more'."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest
