"""Demonstrations as a run wants them: chosen, renamed, shifted, trimmed and thinned. No frame is copied."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from cfg_policy.data.columns import Columns
from cfg_policy.data.episodes import Demos, Episode, column_of, join, listed
from cfg_policy.data.motion import leading_stillness, tolerances
from cfg_policy.data.opening import read_demos
from cfg_policy.errors import CfgPolicyError
from cfg_policy.settings import ActionKind, PolicySettings, View
from cfg_policy.spec import ACTION, action_columns, action_kinds

Value = TypeVar("Value")


def open_sets(sets: Sequence[tuple[str, View]], policy: PolicySettings, fill_missing_chunks: bool) -> Demos:
    """Each path under its own view, as one set."""
    opened: dict[str, Demos] = {}
    for place, (path, view) in enumerate(sets):
        name = f"{path} (set {place})" if path in opened else path
        opened[name] = apply_view(read_demos(path, fill_missing_chunks, view.action), view, policy)
    return join(opened)


def apply_view(demos: Demos, view: View, policy: PolicySettings) -> Demos:
    demos = _renamed(_chosen(demos, view), view.rename)
    episodes = [replace(e, weight=e.weight * view.weight, recorded=e.recorded or e) for e in demos]
    if view.action_offset:
        episodes = [_shifted(e, view.action_offset) for e in episodes if len(e) > abs(view.action_offset)]
        if not episodes:
            raise CfgPolicyError(f"No episode is longer than data.action_offset, {view.action_offset}.")
    if view.trim_idle:
        is_motion = [kind != "position" for kind in _kinds(demos, policy, "trim_idle")]
        tolerance = tolerances([episode.actions for episode in episodes])
        episodes = [_trimmed(episode, is_motion, tolerance) for episode in episodes]
    if view.stride > 1:
        kinds = _kinds(demos, policy, "stride")
        _check_can_sum(demos, policy, kinds)
        episodes = [_thinned(episode, view.stride, kinds) for episode in episodes]
    period = view.control_period or demos.control_period
    poses = demos.poses | {view.rename.get(key, key) for key in view.action or () if view.action_offset > 0}
    return replace(demos, episodes=episodes, control_period=period and period * view.stride, poses=poses)


def _chosen(demos: Demos, view: View) -> Demos:
    wanted = _numbers(view.episodes, demos) if view.episodes is not None else set(_known(demos))
    wanted -= _numbers(view.exclude, demos) if view.exclude is not None else set()
    for number in sorted(wanted & demos.broken.keys()):
        raise CfgPolicyError(f"{demos.broken[number]}\nTo go on without it, add {number} to data.exclude.")
    if not wanted:
        raise CfgPolicyError("data.episodes and data.exclude leave no episode.")
    return replace(demos, episodes=[episode for episode in demos if episode.number in wanted], broken={})


def _known(demos: Demos) -> list[int]:
    return sorted([*(episode.number for episode in demos), *demos.broken])


def _numbers(choice: int | str | list[int], demos: Demos) -> set[int]:
    """From numbers, the name of a split or of a true label, or text like '0-49,60'."""
    known = _known(demos)
    chosen: set[int] = set()
    for piece in map(str, choice) if isinstance(choice, list) else str(choice).replace(" ", "").split(","):
        if piece in demos.splits:
            found = set(demos.splits[piece]) & set(known)
        elif piece in demos.label_keys:
            found = {episode.number for episode in demos if episode.labels.get(piece)}
        elif match := re.fullmatch(r"(\d+)(?:-(\d+))?", piece):
            found = {number for number in known if int(match[1]) <= number <= int(match[2] or match[1])}
        else:
            splits = f", or one of {list(demos.splits)}" if demos.splits else ""
            raise CfgPolicyError(
                f"Cannot read the episodes '{piece}'. Write them as [3, 5] or 0-49,60{splits}."
            )
        if not found:
            raise CfgPolicyError(
                f"There is no episode {piece}. The numbers run from {known[0]} to {known[-1]}."
            )
        chosen |= found
    return chosen


def _renamed(demos: Demos, names: Mapping[str, str]) -> Demos:
    if not names:
        return demos
    keys = [*demos.observation_keys, *demos.label_keys]
    if unknown := [key for key in names if key not in keys]:
        raise CfgPolicyError(f"data.rename has {unknown}, but the keys are {keys}.")
    if len({names.get(key, key) for key in keys} - {ACTION}) < len(set(keys)):
        raise CfgPolicyError(
            f"data.rename would give two keys one name, or take the actions': {dict(names)}."
        )

    def rename(values: Mapping[str, Value]) -> dict[str, Value]:
        return {names.get(key, key): value for key, value in values.items()}

    episodes = [replace(e, observations=Columns(rename(_lazy(e))), labels=rename(e.labels)) for e in demos]
    extras = demos.extras - names.keys()  # a key that the user renames is one that they mean to use
    poses = frozenset(names.get(key, key) for key in demos.poses)
    return replace(
        demos, episodes=episodes, column_names=rename(demos.column_names), extras=extras, poses=poses
    )


def _kinds(demos: Demos, policy: PolicySettings, setting: str) -> list[ActionKind | None]:
    size = demos[0].actions.shape[1]
    kinds = action_kinds(policy.action_kind, size, demos.names_of(ACTION, size))
    if undeclared := [column for column, kind in enumerate(kinds) if kind is None]:
        raise CfgPolicyError(
            f"data.{setting} depends on what the commands are, and columns {listed(undeclared)} do not say. "
            "Set policy.action_kind to position, delta or velocity."
        )
    return kinds


def _check_can_sum(demos: Demos, policy: PolicySettings, kinds: list[ActionKind | None]) -> None:
    names = demos.names_of(ACTION, len(kinds))
    for text, form in policy.rotations.items():
        is_quaternion = form.startswith("quaternion") and text.partition("[")[0] == ACTION
        if is_quaternion and kinds[action_columns(text, len(kinds), names)[0]] != "position":
            raise CfgPolicyError(f"data.stride cannot add up the quaternion steps in '{text}'.")


def _lazy(episode: Episode) -> dict[str, Any]:
    return {key: column_of(episode, key) for key in episode.observations}


def _cut(episode: Episode, rows: slice) -> Episode:
    observations = Columns({key: column.view(rows) for key, column in _lazy(episode).items()})
    rewards = None if episode.rewards is None else np.asarray(episode.rewards)[rows]
    steps = (episode.steps or range(len(episode)))[rows]
    return replace(
        episode, observations=observations, actions=episode.actions[rows], rewards=rewards, steps=steps
    )


def _shifted(episode: Episode, offset: int) -> Episode:
    early, late = slice(-abs(offset)), slice(abs(offset), None)
    seen, taken = (early, late) if offset > 0 else (late, early)
    return replace(_cut(episode, seen), actions=episode.actions[taken])


def _trimmed(episode: Episode, is_motion: list[bool], tolerance: np.ndarray) -> Episode:
    before, after = (
        leading_stillness(a, is_motion, tolerance) for a in (episode.actions, episode.actions[::-1])
    )
    # One resting row stays at each end: the pose that the motion leaves, and the command that ends it.
    start, end = max(0, before - 1), len(episode) - max(0, after - 1)
    return _cut(episode, slice(start, end)) if start < end and before < len(episode) else episode


def _thinned(episode: Episode, stride: int, kinds: list[ActionKind | None]) -> Episode:
    """A long tick goes where the short ones did: to the last position, by the sum, at the mean rate."""
    starts = np.arange(0, len(episode), stride)
    sums = np.add.reduceat(episode.actions.astype(float), starts)
    lasts = episode.actions[np.minimum(starts + stride, len(episode)) - 1]
    actions = np.select(
        [np.array(kinds) == "delta", np.array(kinds) == "velocity"], [sums, sums / stride], lasts
    )
    rewards = None if episode.rewards is None else np.add.reduceat(episode.rewards, starts)
    return replace(_cut(episode, slice(None, None, stride)), actions=actions, rewards=rewards)
