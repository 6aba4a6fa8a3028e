"""Finds the columns that the settings name: their kinds, their rotations and what they are relative to."""

from collections.abc import Sequence
from dataclasses import replace

from cfg_policy.errors import CfgPolicyError
from cfg_policy.settings import ActionKind, PolicySettings, RotationForm
from cfg_policy.spec import ACTION, Anchor, Input, Rotation, Selector, Spec, action_columns, action_kinds

ROTATION_SIZES = {"axis_angle": 3, "quaternion_xyzw": 4, "quaternion_wxyz": 4}


def with_action_space(spec: Spec, settings: PolicySettings) -> Spec:
    kinds = action_kinds(settings.action_kind, spec.action_size, spec.action_names)
    anchors = _anchors(spec, settings, kinds)
    for anchor in anchors:
        if kinds[anchor.action] not in (None, "position"):
            name, kind = spec.action_labels[anchor.action], kinds[anchor.action]
            raise CfgPolicyError(f"'{name}' is a {kind}, and only a position can be relative to the state.")
        kinds[anchor.action] = "position"

    rotations: dict[str | None, list[Rotation]] = {}  # by input, with the actions' under None
    for text, form in settings.rotations.items():
        if Selector.parse(text).key == ACTION or text in (spec.action_names or ()):
            places = [(None, column) for column in action_columns(text, spec.action_size, spec.action_names)]
            _add_rotations(rotations, places, form, text)
        else:
            _add_rotations(rotations, _input_columns(text, spec), form, text)
    spec = replace(
        spec,
        inputs=tuple(replace(item, rotations=tuple(rotations.get(item.name, ()))) for item in spec.inputs),
        action_kinds=tuple(kinds) if any(kinds) else (),
        action_rotations=tuple(rotations.get(None, ())),
        anchors=tuple(anchors),
    )
    _check_anchored_rotations(spec)
    return spec


def _sensors(spec: Spec, key: str) -> list[Input]:
    return [i for i in spec.inputs if i.kind == "vector" and not i.is_goal and i.selector.key == key]


def _input_columns(text: str, spec: Spec) -> list[tuple[str, int]]:
    """Columns of a recorded key -> for each, the input that has it and its place there."""
    selector = Selector.parse(text)
    sensors = _sensors(spec, selector.key)
    if not sensors or len(sensors[0].source_shape) > 1:
        raise CfgPolicyError(f"'{text}' must be columns of a vector input, but the inputs are {spec.names}.")
    width = (*sensors[0].source_shape, 1)[0]
    held = {
        column: (item.name, place)
        for item in sensors
        for place, column in enumerate(item.selector.columns(width))
    }
    if left_out := [column for column in selector.columns(width) if column not in held]:
        raise CfgPolicyError(f"'{text}' has the columns {left_out}, which are in none of {spec.names}.")
    return [held[column] for column in selector.columns(width)]


def _add_rotations(
    rotations: dict[str | None, list[Rotation]],
    places: Sequence[tuple[str | None, int]],
    form: RotationForm,
    text: str,
) -> None:
    size = ROTATION_SIZES.get(form, 1)
    if len(places) % size:
        raise CfgPolicyError(f"'{text}' has {len(places)} columns, but {form} takes {size}.")
    for start in range(0, len(places), size):
        owners, columns = zip(*places[start : start + size], strict=True)
        known = rotations.setdefault(owners[0], [])
        if len(set(owners)) > 1 or any(set(columns) & set(other.columns) for other in known):
            raise CfgPolicyError(f"The rotation '{text}' overlaps another, or is split between inputs.")
        known.append(Rotation(form, columns))


def _anchors(spec: Spec, settings: PolicySettings, kinds: list[ActionKind | None]) -> list[Anchor]:
    size, names = spec.action_size, spec.action_names
    absolute = {column for text in settings.absolute for column in action_columns(text, size, names)}
    pairs: dict[int, tuple[str, int]] = {}
    if isinstance(settings.relative, str):
        moving = [c for c in range(size) if c not in absolute and kinds[c] in (None, "position")]
        pairs = _pair_by_name(settings.relative, moving, spec)
    for text, state in settings.relative.items() if isinstance(settings.relative, dict) else ():
        columns, places = action_columns(text, size, names), _input_columns(state, spec)
        if len(columns) != len(places):
            raise CfgPolicyError(
                f"policy.relative pairs {len(columns)} columns with {len(places)}: '{text}'."
            )
        pairs.update(zip(columns, places, strict=True))
    return [Anchor(column, *place) for column, place in sorted(pairs.items()) if column not in absolute]


def _pair_by_name(key: str, columns: list[int], spec: Spec) -> dict[int, tuple[str, int]]:
    held = set(_input_columns(key, spec) if Selector.parse(key).pieces else ())
    sensors = _sensors(spec, Selector.parse(key).key)
    if not sensors:
        raise CfgPolicyError(f"policy.relative is '{key}', but the inputs are {spec.names}.")
    named = [
        (name, (item.name, place))
        for item in sensors
        for place, name in enumerate(item.column_names or ())
        if not held or (item.name, place) in held
    ]
    by_name = dict(named)
    explicit = f"pair the columns yourself: relative: {{'action[:2]': '{sensors[0].selector.key}[:2]'}}."
    if not spec.action_names or not named or len(by_name) < len(named):
        raise CfgPolicyError(
            f"The columns of the actions and of '{key}' lack distinct names, and their order proves "
            f"nothing. So {explicit}"
        )
    if unpaired := [spec.action_names[c] for c in columns if spec.action_names[c] not in by_name]:
        raise CfgPolicyError(
            f"'{key}' has the columns {list(by_name)}, and none named {unpaired}. "
            f"List those in policy.absolute, or {explicit}"
        )
    return {column: by_name[spec.action_names[column]] for column in columns}


def _check_anchored_rotations(spec: Spec) -> None:
    anchors = {anchor.action: anchor for anchor in spec.anchors}
    for form, columns in spec.action_rotations:
        paired = [anchors[column] for column in columns if column in anchors]
        if 0 < len(paired) < len(columns):
            raise CfgPolicyError(f"The {form} in action columns {list(columns)} is only partly relative.")
        for anchor in paired:
            for other in spec.input(anchor.input).rotations:
                if anchor.column in other.columns and other.form != form:
                    raise CfgPolicyError(
                        f"An action in {form} cannot be relative to '{anchor.input}', in {other.form}."
                    )
