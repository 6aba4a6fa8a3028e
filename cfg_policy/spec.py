"""What a policy senses and does."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from cfg_policy.errors import CfgPolicyError
from cfg_policy.settings import ActionKind, Kind, RotationForm

ACTION = "action"


def flatten(observation: Any, prefix: str = "") -> dict[str, Any]:
    """Nested mappings -> one, with keys like 'arm/joints'. A bare array gets the empty key."""
    if not isinstance(observation, Mapping):
        return {prefix: observation}
    flat = {}
    for key, value in observation.items():
        flat.update(flatten(value, f"{prefix}/{key}" if prefix else str(key)))
    return flat


@dataclass(frozen=True)
class Selector:
    """A key, or some columns of it: `state`, `state[:2]`, `state[0,3:]`, `arm/joints[-1]`.

    The key of an observation that is a bare array is empty, so its columns are `[:2]`.
    """

    key: str
    pieces: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Selector":
        match = re.fullmatch(r"(.*)\[(.*)\]", text)
        if not match:
            return cls(text)
        pieces = tuple(match[2].replace(" ", "").split(","))
        if not all(re.fullmatch(r"-?\d+|(-?\d+)?:(-?\d+)?(:-?[1-9]\d*)?", piece) for piece in pieces):
            raise CfgPolicyError(f"Cannot read the columns in '{text}'. Write them as [:2], [3] or [0,2:4].")
        return cls(match[1], pieces)

    def __str__(self) -> str:
        return f"{self.key}[{','.join(self.pieces)}]" if self.pieces else self.key

    def columns(self, width: int) -> list[int]:
        """The chosen columns, of `width`. Unlike in Python, a slice past the end is a mistake."""
        chosen: list[int] = []
        for piece in self.pieces or (":",):
            numbers = [int(number) if number else None for number in piece.split(":")]
            start = numbers[0] or 0
            whole = slice(*numbers) if ":" in piece else slice(start, start + 1 or None)
            found = range(width)[whole]
            if not found or abs(start) > width or abs(whole.stop or 0) > width:
                raise CfgPolicyError(f"'{self}' asks for columns that are not there: it has {width}.")
            chosen += found
        return chosen


class Rotation(NamedTuple):
    form: RotationForm
    columns: tuple[int, ...]


class Anchor(NamedTuple):
    """An action column is learned relative to the present value of this column of an input."""

    action: int
    input: str
    column: int


@dataclass(frozen=True)
class Input:
    """One condition of the policy."""

    name: str
    kind: Kind
    source: str  # the selector that finds it in the demonstrations
    source_shape: tuple[int, ...]  # one step of that key, as recorded
    shape: tuple[int, ...]  # one step as the network gets it: (size,), (rows, columns, channels) or ()
    frames: int  # steps of history that the network sees; labels, text and goals have one
    dropout: float
    is_goal: bool = False  # in training, the source's value at the end of the episode
    integer: bool = False  # recorded as whole numbers, which for depth implies a unit
    classes: tuple[int, ...] | tuple[str, ...] = ()  # a label's values
    column_names: tuple[str, ...] | None = None
    rotations: tuple[Rotation, ...] = ()
    is_quality: bool = False  # not sensed: a label of the good steps, which a plan always asks for

    @cached_property
    def selector(self) -> Selector:
        return Selector.parse(self.source)

    @property
    def own_key(self) -> str:
        """Where stored rollouts hold this input, if the environment lacks the rest of its recorded key."""
        return f"input {self.name}".translate(str.maketrans("[]:", "()-"))

    @property
    def is_camera(self) -> bool:
        return self.kind in ("image", "depth")


@dataclass(frozen=True)
class Spec:
    """A policy's inputs and its output."""

    inputs: tuple[Input, ...]
    history: int
    horizon: int
    action_size: int
    action_names: tuple[str, ...] | None = None
    control_period: float | None = None  # seconds per tick
    prefix: int = 0  # the most committed actions that a plan can continue from
    action_kinds: tuple[ActionKind | None, ...] = ()  # per column, if any is declared
    action_rotations: tuple[Rotation, ...] = ()
    anchors: tuple[Anchor, ...] = ()

    def input(self, name: str) -> Input:
        return self.inputs[self.names.index(name)]

    def sensed(self, absent: Iterable[str] = ()) -> list[Input]:
        """The inputs that an observation must hold."""
        return [item for item in self.inputs if not item.is_quality and item.name not in absent]

    @cached_property
    def kinds(self) -> tuple[ActionKind | None, ...]:
        return self.action_kinds or (None,) * self.action_size

    @cached_property
    def is_motion(self) -> list[bool]:
        """Per action column, whether repeating a command keeps the robot moving."""
        return [kind in ("delta", "velocity") for kind in self.kinds]

    @property
    def action_labels(self) -> list[str]:
        return list(self.action_names or (f"{ACTION}[{column}]" for column in range(self.action_size)))

    @property
    def names(self) -> list[str]:
        return [item.name for item in self.inputs]

    @property
    def has_camera(self) -> bool:
        return any(item.is_camera for item in self.inputs)


def check_names(setting: str, given: Iterable[str], inputs: list[str]) -> None:
    """Refuse a setting that speaks of an input that the policy does not have."""
    for name in given:
        if name not in inputs:
            raise CfgPolicyError(f"{setting} names '{name}', but the policy's inputs are {inputs}.")


def action_columns(text: str, size: int, names: Sequence[str] | None) -> list[int]:
    """From a column's name, 'action' or 'action[...]'."""
    if names and text in names:
        return [names.index(text)]
    selector = Selector.parse(text)
    if selector.key != ACTION:
        named = f"one of {list(names)}, or " if names else ""
        raise CfgPolicyError(f"'{text}' is no action column. Write {named}numbers as in 'action[:2]'.")
    return selector.columns(size)


def action_kinds(
    declared: ActionKind | Mapping[str, ActionKind] | None, size: int, names: Sequence[str] | None
) -> list[ActionKind | None]:
    if not isinstance(declared, Mapping):
        return [declared] * size
    kinds = {column: kind for text, kind in declared.items() for column in action_columns(text, size, names)}
    return [kinds.get(column) for column in range(size)]
