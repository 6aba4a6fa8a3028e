"""The inputs of a policy for which none are named: only what a robot has when it acts."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from cfg_policy.data.episodes import TASK, Demos, column_of, listed
from cfg_policy.errors import CfgPolicyError
from cfg_policy.settings import PolicySettings

# What a recorder notes beside the sensors. It may be a whole key, or the last part of one.
BOOKKEEPING = re.compile(
    r"(.*[/.])?((\w+_)?actions?([/.].*)?|(\w+_)?(rewards?|success|dones?)|returns?(_to_go)?|advantages?"
    r"|discounts?|(is_)?(terminal|first|last)|terminated|truncated|terminals|terminations|truncations"
    r"|timeouts?|\w+_is_pad|time|(\w+_)?time_?stamps?(_\w+|[/.].*)?|(time_?)?step(_count)?"
    r"|(frame|episode|step)_(index|idx|id)|task_index|next[_./].*"
    r"|\w*demo_(start|end)_pose|(datagen_info|subtask_terms)/.*)|index",
    re.IGNORECASE,
)
EPISODES_COMPARED = 50
WIDEST_COMPARED = 512


@dataclass
class Choice:
    inputs: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # reasons, by key
    warnings: list[str] = field(default_factory=list)
    has_task: bool = False

    def applied_to(self, settings: PolicySettings) -> PolicySettings:
        # As a label, the task needs no language model.
        kinds = {TASK: "label", **settings.kinds} if self.has_task else settings.kinds
        inputs = [name for name in self.inputs if name != settings.quality]
        return replace(settings, inputs=inputs, kinds=kinds)


def choose_sensors(demos: Demos, available: set[str] | None = None) -> Choice:
    """The observations or, where there are none, the labels. `available` narrows them to an environment's."""
    choice, copies = Choice(), {}
    observed = demos.observation_keys
    for key in dict.fromkeys([*observed, *demos.label_keys]):
        is_task = key == TASK and (key in demos.extras or key not in observed)
        if available is not None and key not in available:
            choice.left_out[key] = "not in the environment"
        elif is_task and observed and available is None:
            choice.has_task = _tasks_differ(demos)
            if choice.has_task:
                choice.inputs.append(key)
            else:
                choice.left_out[key] = "the same throughout"
        elif BOOKKEEPING.fullmatch(key) or (key in demos.extras and not is_task):
            choice.left_out[key] = "not a sensor"
        elif observed and key not in observed and available is None:
            choice.left_out[key] = "a label"
        elif not _holds_arrays(demos, key):
            choice.left_out[key] = "not an array in every episode"
        elif not (copied := _copied_columns(demos, key)).any():
            choice.inputs.append(key)
        elif copied.all():
            copies[key] = choice.left_out[key] = "copies the action"
        else:
            choice.inputs.append(f"{key}[{_spans(~copied)}]")
            choice.left_out[f"{key}[{_spans(copied)}]"] = "copies the action"
    if copies and not set(choice.inputs) - {TASK}:
        choice.inputs += [key for key in copies if choice.left_out.pop(key)]
        choice.warnings.append(f"{list(copies)} copies the action, but is kept: there is no other sensor.")
    return choice


def _tasks_differ(demos: Demos) -> bool:
    told = [episode for episode in demos if episode.has(TASK)]
    return len({str(text) for episode in told for text in np.unique(column_of(episode, TASK)[:])}) > 1


def _holds_arrays(demos: Demos, key: str) -> bool:
    having = [e for e in demos if e.has(key)]
    column = column_of(having[0], key)
    is_numeric = column.dtype.kind in "biuf" and all(column.shape)
    if len(having) < len(demos) and is_numeric:
        lacking = [e.name for e in demos if not e.has(key)]
        raise CfgPolicyError(
            f"'{key}' is missing from {listed(lacking)}. Either leave those out with data.exclude, "
            "name the inputs to use in policy.inputs, or give it one name with data.rename."
        )
    return len(having) == len(demos) and (
        is_numeric or any(isinstance(v, str | bytes) for v in column[:1].flat)
    )


def _copied_columns(demos: Demos, key: str) -> np.ndarray:
    """Per column, whether it is part of a copy of the present or the previous action.

    One equal column in a larger state, such as a gripper that reads back its command, is no copy.
    """
    first = column_of(demos[0], key)
    width = int(np.prod(first.shape[1:]))
    recordings = (e.recorded or e for e in demos.episodes[:: max(1, len(demos) // EPISODES_COMPARED)])
    episodes = [episode for episode in recordings if len(episode) > 1 and key not in demos.poses]
    none = np.zeros(width, dtype=bool)
    if first.ndim > 2 or width > WIDEST_COMPARED or first.dtype.kind not in "biuf" or not episodes:
        return none
    pairs = [(column_of(e, key)[1:].reshape(len(e) - 1, -1), e.actions) for e in episodes]
    pairs = [
        (seen, taken)
        for seen, taken in pairs
        if (seen.shape[1], taken.shape[1]) == (width, demos[0].actions.shape[1])
    ]
    if not pairs:
        return none
    values = np.concatenate([seen for seen, _ in pairs], dtype=float)
    now, before = (
        np.concatenate([taken[rows] for _, taken in pairs]) for rows in (slice(1, None), slice(-1))
    )
    changing = now != before  # at rest, a true sensor may equal the command
    varies, lively = np.ptp(values, axis=0) > 0, np.flatnonzero(changing.any(0))
    for actions in (now, before) if len(lively) else ():
        equal = np.array([_mostly_equal(values[changing[:, c]], actions[changing[:, c], c]) for c in lively])
        copied = equal.any(0) & varies
        if copied.any() and (copied == varies).all():
            return ~none
        if (equal & varies).any(1).all():
            return copied
    return none


def _mostly_equal(values: np.ndarray, action: np.ndarray) -> np.ndarray:
    """(rows, columns), (rows,) -> (columns,)."""
    return np.isclose(values, action[:, None], rtol=1e-6, atol=1e-9).mean(0) > 0.98


def _spans(chosen: np.ndarray) -> str:
    """[1, 1, 0, 1] -> '0:2,3:4'."""
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    return ",".join(f"{start}:{end}" for start, end in edges.reshape(-1, 2))
