"""Angles and rotations as numbers that do not jump: a cosine and a sine, or two columns of the matrix."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from cfg_policy.spec import Rotation

TURN = {"radians": math.tau, "degrees": 360.0}


def to_quaternion(values: Tensor, form: str) -> Tensor:
    """(..., 3 or 4) -> unit (..., 4), as w, x, y, z."""
    if form == "axis_angle":
        angle = values.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        return torch.cat([(angle / 2).cos(), values * (angle / 2).sin() / angle], dim=-1)
    return normalize(_pick(values, (3, 0, 1, 2)) if form == "quaternion_xyzw" else values, dim=-1)


def from_quaternion(q: Tensor, form: str) -> Tensor:
    if form == "axis_angle":
        sine = q[..., 1:].norm(dim=-1, keepdim=True).clamp(min=1e-6)
        return q[..., 1:] * 2 * torch.atan2(sine, q[..., :1]) / sine
    return _pick(q, (1, 2, 3, 0)) if form == "quaternion_xyzw" else q


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return _pick(a, (1, 2, 0)) * _pick(b, (2, 0, 1)) - _pick(a, (2, 0, 1)) * _pick(b, (1, 2, 0))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def compose(p: Tensor, q: Tensor) -> Tensor:
    a, u, b, v = p[..., :1], p[..., 1:], q[..., :1], q[..., 1:]
    return torch.cat([a * b - _dot(u, v), a * v + b * u + _cross(u, v)], dim=-1)


def inverse(q: Tensor) -> Tensor:
    return torch.cat([q[..., :1], -q[..., 1:]], dim=-1)


def to_six(q: Tensor) -> Tensor:
    """(..., 4) -> the first two columns of the matrix (..., 6), which q and -q share."""
    w, x, y, z = q.unbind(-1)
    first = [0.5 - y * y - z * z, x * y + w * z, x * z - w * y]
    second = [x * y - w * z, 0.5 - x * x - z * z, y * z + w * x]
    return 2 * torch.stack(first + second, dim=-1)


def from_six(six: Tensor) -> Tensor:
    """(..., 6), made orthonormal -> (..., 4)."""
    a = normalize(six[..., :3], dim=-1)
    b = normalize(six[..., 3:] - _dot(a, six[..., 3:]) * a, dim=-1)
    (xx, yx, zx), (xy, yy, zy), (xz, yz, zz) = (column.unbind(-1) for column in (a, b, _cross(a, b)))
    # These are the rows of 4 q qᵀ. Each is a multiple of q, and the longest is the most exact.
    rows = [
        [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
        [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
        [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
        [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
    ]
    longest, *others = (torch.stack(row, dim=-1) for row in rows)
    for row in others:
        longest = torch.where(_dot(row, row) > _dot(longest, longest), row, longest)
    return normalize(longest, dim=-1)


def nearest(values: Tensor, reference: Tensor, form: str) -> Tensor:
    """Of the ways to write each rotation (..., columns), the one closest to `reference`."""
    if form in TURN:
        return values - TURN[form] * ((values - reference) / TURN[form]).round()
    q = to_quaternion(values, form)
    return from_quaternion(torch.where(_dot(q, to_quaternion(reference, form)) < 0, -q, q), form)


class Coordinates(nn.Module):
    """(..., columns) <-> (..., size): the plain columns, then 2 numbers per angle and 6 per rotation.

    With an `anchor`, shaped like the columns, they are taken relative to it.
    """

    plain: Tensor
    order: Tensor

    def __init__(self, columns: int, rotations: Sequence[Rotation]) -> None:
        super().__init__()
        self.rotations = rotations
        turning = [column for rotation in rotations for column in rotation.columns]
        plain = [column for column in range(columns) if column not in turning]
        self.sizes = [len(plain), *(2 if rotation.form in TURN else 6 for rotation in rotations)]
        self.size = sum(self.sizes)
        self.register_buffer("plain", torch.tensor(plain, dtype=torch.int64), persistent=False)
        self.register_buffer("order", torch.tensor(plain + turning).argsort(), persistent=False)

    def forward(self, values: Tensor, anchor: Tensor | None = None) -> Tensor:
        moved = values if anchor is None else values - anchor
        if not self.rotations:
            return moved
        parts = [moved.index_select(-1, self.plain)]
        for form, columns in self.rotations:
            if form in TURN:
                angle = _pick(moved, columns) * (math.tau / TURN[form])
                parts += [angle.cos(), angle.sin()]
            else:
                q = to_quaternion(_pick(values, columns), form)
                if anchor is not None:
                    q = compose(inverse(to_quaternion(_pick(anchor, columns), form)), q)
                parts.append(to_six(q))
        return torch.cat(parts, dim=-1)

    def restore(self, features: Tensor, anchor: Tensor | None, reference: Tensor) -> Tensor:
        """Undo `forward`, writing each rotation in the way closest to `reference` (columns,)."""
        if not self.rotations:
            return features if anchor is None else features + anchor
        plain, *turning = features.split(self.sizes, dim=-1)
        parts = [plain if anchor is None else plain + anchor.index_select(-1, self.plain)]
        for (form, columns), part in zip(self.rotations, turning, strict=True):
            if form in TURN:
                value = torch.atan2(part[..., 1:], part[..., :1]) * (TURN[form] / math.tau)
                value = value if anchor is None else value + _pick(anchor, columns)
            else:
                q = from_six(part)
                q = q if anchor is None else compose(to_quaternion(_pick(anchor, columns), form), q)
                value = from_quaternion(q, form)
            parts.append(nearest(value, _pick(reference, columns), form))
        return torch.cat(parts, dim=-1).index_select(-1, self.order)


def _pick(values: Tensor, columns: Sequence[int]) -> Tensor:
    # Indexing by a list would copy it to the device, which a CUDA graph cannot capture.
    return torch.stack([values[..., column] for column in columns], dim=-1)
