"""Between a robot's commands and the numbers that the network learns."""

from collections.abc import Iterable, Mapping
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from cfg_policy.errors import CfgPolicyError
from cfg_policy.policy.rotations import TURN, Coordinates, from_quaternion, nearest, to_quaternion
from cfg_policy.policy.scaling import Scaler
from cfg_policy.spec import Spec


class ActionSpace(Scaler):
    """Makes actions relative to the state, unwinds their rotations and standardises them; and back."""

    least: Tensor  # this and `most` bound the commands, as `low` and `high` bound their coordinates
    most: Tensor
    usual: Tensor  # a command whose rotations are written as the demonstrations write theirs
    picks: Tensor

    def __init__(self, spec: Spec) -> None:
        coordinates = Coordinates(spec.action_size, spec.action_rotations)
        super().__init__(coordinates.size)
        self.coordinates = coordinates
        self.is_plain = not spec.anchors and not spec.action_rotations
        self.anchor_inputs = list(dict.fromkeys(anchor.input for anchor in spec.anchors))
        if not self.is_plain:
            for name, value in {"least": -1.0, "most": 1.0, "usual": 0.0}.items():
                self.register_buffer(name, torch.full((spec.action_size,), value))
            self.register_buffer("picks", self._picks(spec), persistent=False)

    def _picks(self, spec: Spec) -> Tensor:
        """Where each column's anchor is in (0, 1, the anchor inputs end to end)."""
        picks = [0] * spec.action_size
        for form, columns in spec.action_rotations:
            if form.startswith("quaternion"):  # no turn at all has w = 1
                picks[columns[form[-4:].index("w")]] = 1
        sizes = (spec.input(name).shape[0] for name in self.anchor_inputs)
        starts = dict(zip(self.anchor_inputs, accumulate(sizes, initial=2), strict=False))
        for anchor in spec.anchors:
            picks[anchor.action] = starts[anchor.input] + anchor.column
        return torch.tensor(picks)

    def anchor(self, values: Mapping[str, Tensor]) -> Tensor | None:
        """Inputs (batch, frames, size), in the robot's units -> the present state (batch, 1, action)."""
        if not self.anchor_inputs:
            return None
        latest = [values[name][:, -1:] for name in self.anchor_inputs]
        zero = torch.zeros_like(latest[0][..., :1])
        return torch.cat([zero, zero + 1, *latest], dim=-1).index_select(-1, self.picks)

    def encode(self, actions: Tensor, anchor: Tensor | None) -> Tensor:
        """(batch, horizon, action) -> (batch, horizon, size)."""
        return self(self.coordinates(actions, anchor))

    def decode(self, values: Tensor, anchor: Tensor | None) -> Tensor:
        """(batch, horizon, size) -> (batch, horizon, action), within the demonstrated range."""
        if self.is_plain:
            return self.restore(values)
        return self.coordinates.restore(self.restore(values), anchor, self.usual).clamp(self.least, self.most)

    def fit_to(self, actions: Tensor, chunks: Iterable[tuple[Mapping[str, Tensor], Tensor]]) -> None:
        """actions (steps, action). `chunks` has the same in batches of windows, with their anchor inputs."""
        if self.anchor_inputs:
            self.fit(self.coordinates(chunk, self.anchor(values)) for values, chunk in chunks)
        else:
            self.fit([self.coordinates(actions)])
        if self.is_plain:
            return
        self.least, self.most = actions.aminmax(dim=0)
        self.usual = (self.least + self.most) / 2
        for form, places in self.coordinates.rotations:
            columns = list(places)
            if form not in TURN:
                self.usual[columns] = _mean_rotation(actions[:, columns], form)
                # A bound on each column would turn one rotation into another.
                self.least[columns], self.most[columns] = -np.inf, np.inf
            elif (self.most - self.least)[columns] > 1.01 * TURN[form]:
                raise CfgPolicyError(
                    f"Action column {columns[0]} spans more than one turn in {form}, so it does not wrap. "
                    "Leave it out of policy.rotations, or give its true unit."
                )

    def limits(self) -> tuple[Tensor, Tensor]:
        """The demonstrated range of the commands: two of (action,)."""
        return (self.low, self.high) if self.is_plain else (self.least, self.most)

    def span(self) -> np.ndarray:
        """The width of that range (action,). The columns of a rotation have no bounds, and count as 2."""
        low, high = self.limits()
        return np.nan_to_num((high - low).cpu().numpy(), posinf=2.0)


def _mean_rotation(values: Tensor, form: str) -> Tensor:
    q = to_quaternion(values, form)
    mean = torch.linalg.eigh(q.T @ q).eigenvectors[:, -1]
    return from_quaternion(mean if (q @ mean).sum() >= 0 else -mean, form)


def difference(after: np.ndarray, before: np.ndarray, spec: Spec) -> np.ndarray:
    """after - before, of commands (..., action), with angles and rotations going the short way round."""
    change = after - before
    for form, places in spec.action_rotations:
        start, end = (torch.tensor(values[..., list(places)]) for values in (before, after))
        change[..., list(places)] = (nearest(end, start, form) - start).numpy()
    return change


def at_rest(command: np.ndarray, spec: Spec) -> np.ndarray:
    """What stands still after `command` (..., action): positions stay, deltas and velocities are zero."""
    rest = np.where(spec.is_motion, np.zeros_like(command), command)
    for form, columns in spec.action_rotations:
        if form.startswith("quaternion") and spec.is_motion[columns[0]]:
            rest[..., columns[form[-4:].index("w")]] = 1
    return rest
