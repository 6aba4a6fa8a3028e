"""Works out a policy's spec from the demonstrations and the settings."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cfg_policy.data.action_space import with_action_space
from cfg_policy.data.columns import Column
from cfg_policy.data.episodes import Demos, column_of
from cfg_policy.errors import CfgPolicyError
from cfg_policy.policy.reader import picture_shape
from cfg_policy.settings import QUALITY, Kind, PolicySettings
from cfg_policy.spec import ACTION, Input, Selector, Spec, check_names

SMALLEST_PICTURE = 16
QUALITY_DROPOUT = 0.3
MOST_MODES = 16  # an integer with more values, which also changes within episodes, is a reading


def describe(demos: Demos, settings: PolicySettings) -> Spec:
    action_size, sensors = demos[0].actions.shape[1], settings.inputs or []
    sources = {source: source for source in sensors} | settings.goals
    names = [*sensors, *settings.goals, *[QUALITY] * bool(settings.quality)]
    if not sources or len(names) != len(set(names)):
        raise CfgPolicyError(f"A policy needs at least one input, each named once, not {names}.")
    for setting in ("kinds", "input_dropout", "encoders"):
        check_names(f"policy.{setting}", getattr(settings, setting), names)
    inputs = tuple(describe_input(name, sources, demos, settings) for name in sources)
    if settings.quality:
        dropout = settings.input_dropout.get(QUALITY, QUALITY_DROPOUT)
        inputs += (Input(QUALITY, "label", QUALITY, (), (), 1, dropout, classes=(0, 1), is_quality=True),)

    labels = [item.name for item in inputs if item.kind == "label"]
    if settings.classifier is not None and settings.classifier not in labels:
        raise CfgPolicyError(f"policy.classifier is '{settings.classifier}', but the labels are {labels}.")
    action_names = demos.names_of(ACTION, action_size)
    prefix = 3 * settings.horizon // 8 if settings.prefix is None else settings.prefix
    spec = Spec(
        inputs, settings.history, settings.horizon, action_size, action_names, demos.control_period, prefix
    )
    return with_action_space(spec, settings)


def describe_input(name: str, sources: Mapping[str, str], demos: Demos, settings: PolicySettings) -> Input:
    selector = Selector.parse(sources[name])
    example = column_of(demos[0], selector.key)
    raw = example.shape[1:]
    if selector.pieces and len(raw) != 1:
        raise CfgPolicyError(f"'{selector}' chooses columns, but a step of that key has shape {raw}.")
    columns = selector.columns(raw[0]) if selector.pieces else range(math.prod(raw))
    kind = settings.kinds.get(name) or _infer_kind(example)
    classes: tuple[Any, ...] = ()
    if kind == "label":
        by_episode = _classes(demos, selector)
        classes = tuple(sorted(set().union(*by_episode)))
        if name not in settings.kinds and len(classes) > MOST_MODES and max(map(len, by_episode)) > 1:
            kind, classes = "vector", ()

    shape: tuple[int, ...] = ()
    if kind == "vector":
        shape = (len(columns),)
    elif kind in ("image", "depth"):
        shape = _network_picture(name, kind, raw, settings.image_size)
    named = demos.names_of(selector.key, math.prod(raw))
    is_goal = name in settings.goals
    return Input(
        name=name,
        kind=kind,
        source=str(selector),
        source_shape=raw,
        shape=shape,
        frames=1 if is_goal or kind in ("label", "text") else settings.history,
        dropout=settings.input_dropout.get(name, settings.dropout / 2 if len(sources) > 1 else 0.0),
        is_goal=is_goal,
        integer=example.dtype.kind in "biu",
        classes=classes,
        column_names=tuple(named[column] for column in columns) if named else None,
    )


def _infer_kind(example: Column) -> Kind:
    if example.dtype.kind in "USOT":
        return "text"
    if example.dtype.kind in "biu" and math.prod(example.shape[1:]) == 1:
        return "label"
    picture = picture_shape(example.shape[1:])
    if picture and min(picture[:2]) >= SMALLEST_PICTURE:
        return "depth" if picture[2] == 1 else "image"
    return "vector"


def _classes(demos: Demos, selector: Selector) -> list[set[Any]]:
    """The values in each episode."""
    found = []
    for episode in (e for e in demos if e.has(selector.key)):
        values = column_of(episode, selector.key)[:]
        if selector.pieces:
            values = values[:, selector.columns(values.shape[1])]
        is_whole = values.dtype.kind in "biuf" and (values % 1 == 0).all()
        if not (is_whole or values.dtype.kind in "USOT") or values.size != len(values):
            raise CfgPolicyError(
                f"The label '{selector}' must be one whole number or string a step; see {episode.name}."
            )
        distinct = np.unique(values).tolist()
        found.append(
            {int(v) if is_whole else v.decode() if isinstance(v, bytes) else str(v) for v in distinct}
        )
    return found


def _network_picture(name: str, kind: Kind, raw: tuple[int, ...], size: int) -> tuple[int, ...]:
    picture = picture_shape(raw)
    if picture is None or (picture[2] == 1) != (kind == "depth"):
        raise CfgPolicyError(f"'{name}' cannot be of the kind {kind}: one step of it has shape {raw}.")
    rows, columns, channels = picture
    scale = min(1, size / max(rows, columns))
    return max(4, round(rows * scale)), max(4, round(columns * scale)), min(channels, 3)
