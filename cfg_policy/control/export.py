"""One ONNX file that needs nothing of ours: the planner, with what a Reader does to raw values before it."""

import copy
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn import functional

from cfg_policy.control.controller import PolicyLike, action_bounds, as_policy
from cfg_policy.control.onnx_model import to_onnx
from cfg_policy.control.timeline import Timeline
from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import PathLike, atomic
from cfg_policy.method.guidance import pass_weights
from cfg_policy.policy.actions import difference
from cfg_policy.policy.planner import Planner, guidance_groups
from cfg_policy.policy.policy import Policy
from cfg_policy.policy.reader import picture_shape
from cfg_policy.settings import ALL, ControlSettings, Guidance
from cfg_policy.spec import Input

TOLERANCE = 1e-4  # of each action column's range
FIXED_INPUTS = ["guidance", "noise", "prefix", "committed"]


def raw_shape(item: Input) -> tuple[int, ...]:
    """One step of a camera: as recorded, with its channels last and no alpha."""
    return *(picture_shape(item.source_shape) or ())[:2], item.shape[2]


class RawInput(nn.Module):
    """(batch, frames, *raw shape) -> (batch, frames, *shape), as the input's Reader gives it."""

    def __init__(self, item: Input) -> None:
        super().__init__()
        self.kind = item.kind
        self.classes = [value for value in item.classes if isinstance(value, int)]
        sizes = zip(raw_shape(item)[:2], item.shape[:2], strict=True) if item.is_camera else ()
        shrinks = item.is_camera and raw_shape(item) != item.shape
        self.filters = [_filter(before, after, item.kind) for before, after in sizes if shrinks]

    def forward(self, values: Tensor) -> Tensor:
        if self.classes:  # an unknown label gets an index past the table's end, which the runtime refuses
            matches = values[..., None] == torch.tensor(self.classes)
            return torch.where(matches, torch.arange(len(self.classes)), len(self.classes)).amin(-1)
        if self.kind == "depth":
            values = torch.where(values.isfinite(), values, 0.0)
        if not self.filters:
            return values
        planes = values.float().movedim(-1, 2)
        for weights in reversed(self.filters):
            planes = (planes @ weights).mT
            planes = (planes + 0.5).floor() if self.kind == "image" else planes
        return planes.movedim(2, -1).to(values.dtype)


def _filter(before: int, after: int, kind: str) -> Tensor:
    """Resizing along one axis, as a matrix (before, after)."""
    impulses = torch.eye(before, dtype=torch.float64)[None, None]
    if kind == "depth":
        return functional.interpolate(impulses.float(), (before, after), mode="nearest-exact")[0, 0]
    weights = functional.interpolate(impulses, (before, after), mode="bilinear", antialias=True)[0, 0]
    unit = 2.0 ** -math.floor(math.log2(32767.5 / weights.max()))  # PyTorch resizes bytes with 16-bit weights
    return ((weights / unit + 0.5).floor() * unit).float()


class Portable(nn.Module):
    """Takes guidance scales in place of the passes' weights, and raw inputs in place of read ones."""

    def __init__(self, policy: Policy, control: ControlSettings) -> None:
        super().__init__()
        if control.classifier_guidance is not None:
            raise CfgPolicyError("Classifier guidance needs gradients, which an ONNX graph does not have.")
        stored = control.effective_guidance
        self.scales = dict(stored) if isinstance(stored, dict) else {ALL: stored}
        # Any scale but 0 and 1 needs every pass. A policy trained without dropout has only one.
        doubled: Guidance = 2.0 if policy.settings.dropout else stored
        doubled = dict.fromkeys(stored, 2.0) if isinstance(stored, dict) else doubled
        self.planner = Planner(policy, every_pass := replace(control, guidance=doubled))
        self.inputs = nn.ModuleList(RawInput(item) for item in self.planner.inputs)
        self.bounds = [torch.from_numpy(bound) for bound in action_bounds(policy, None)]

        def weights(scales: dict[frozenset[str], float]) -> list[float]:
            mix = pass_weights(scales, frozenset(control.absent))
            return [mix.get(dropped, 0.0) for dropped in self.planner.passes]

        self.plain = torch.tensor(weights({}))
        groups = guidance_groups(every_pass, policy.spec.names)
        pushed = torch.tensor([weights({group: 2.0}) for group in groups])
        self.slopes = pushed.reshape(len(groups), len(self.plain)) - self.plain
        self.is_guided = len(self.plain) > 1
        self.training = False

    def forward(
        self, guidance: Tensor, noise: Tensor, prefix: Tensor, committed: Tensor, *values: Tensor
    ) -> Tensor:
        """guidance (groups,); noise (batch, horizon, size), with draws for DDPM; the rest as Planner's."""
        read = (convert(value) for convert, value in zip(self.inputs, values, strict=True))
        weights = self.plain + (guidance - 1) @ self.slopes
        plan = self.planner(weights, noise[:, None] if noise.ndim == 3 else noise, prefix, committed, *read)
        return plan.clamp(*self.bounds)


def export(policy: PolicyLike, path: PathLike, texts: Sequence[str] = (), **control: Any) -> float:
    """Write the file if it plans as PyTorch does, and give the largest difference, as a share of the range.

    The embeddings of `texts` go into its metadata. Other keywords are control settings.
    """
    policy = as_policy(policy)
    policy = policy if policy.device.type == "cpu" else copy.deepcopy(policy).cpu()
    path, settings = Path(path).expanduser(), policy.control_with(**control)
    if path.suffix != ".onnx" or path.is_dir():
        raise CfgPolicyError(f"Give a file whose name ends in .onnx, not {path}.")
    if texts and policy.text_encoder is None:
        raise CfgPolicyError("This policy has no text input, so it takes no texts.")
    timeline, portable = Timeline(policy.spec, settings, 1, 0), Portable(policy, settings)
    names = [item.name for item in portable.planner.inputs]
    if taken := set(names) & {*FIXED_INPUTS, "actions"}:
        raise CfgPolicyError(f"The graph needs the names {sorted(taken)} for itself. Train with data.rename.")
    example, _ = _example(policy, portable, settings, 3)
    model = to_onnx(policy, portable, tuple(map(torch.from_numpy, example.values())), list(example))
    described = {
        "spec": asdict(policy.spec),
        "control": asdict(replace(settings, replan_every=timeline.replan_every, commit=timeline.commit)),
        "guidance": portable.scales if portable.is_guided else {},
        "texts": {text: policy.embed(np.array([text], dtype=object))[0].tolist() for text in texts},
    }
    model.metadata_props.add(key="cfg_policy", value=json.dumps(described))
    graph = model.SerializeToString()
    error = _parity(policy, portable, settings, graph)
    if not error <= TOLERANCE:
        raise CfgPolicyError(
            f"The graph's plans differ from PyTorch's by {error:.1e} of the action range, more than "
            f"{TOLERANCE:.0e}. Nothing was written."
        )
    with atomic(path) as draft:
        draft.write_bytes(graph)
    return error


def _example(
    policy: Policy, portable: Portable, control: ControlSettings, batch: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Random inputs for the graph, in the demonstrated ranges, and the plans that PyTorch makes of them."""
    rng, spec, planner = np.random.default_rng(batch), policy.spec, portable.planner
    fed, seen = {}, {}
    for item in planner.inputs:
        shape, reader = (batch, item.frames), policy.readers[item.name]
        if item.kind == "text":
            seen[item.name] = rng.choice(np.array(["pick it up", "go left"], dtype=object), shape)
            fed[item.name] = policy.embed(seen[item.name])
        elif item.kind == "label":
            seen[item.name] = reader.unread(indices := rng.integers(len(item.classes), size=shape))
            fed[item.name] = indices if reader.reads_strings else seen[item.name]
        elif item.is_camera:
            pixels = rng.integers(256, size=(*shape, *raw_shape(item)), dtype=np.uint8)
            fed[item.name] = pixels.astype(reader.dtype)
            alpha = (picture_shape(item.source_shape) or ())[2] - pixels.shape[-1]
            seen[item.name] = reader.unread(np.pad(fed[item.name], [(0, 0)] * 4 + [(0, alpha)]))
        else:
            low, high = policy.demonstrated.ranges.get(item.name, (-1, 1))
            values = rng.uniform(low, high, (*shape, *item.shape))
            fed[item.name] = seen[item.name] = values.astype(np.float32)
    noise = rng.standard_normal((batch, *planner.noise_shape), dtype=np.float32)
    scales = {
        name: scale + 0.5 * (batch > 1 and portable.is_guided) for name, scale in portable.scales.items()
    }
    guidance = scales if isinstance(control.guidance, dict) else scales[ALL]
    reference, length = copy.copy(policy), min(spec.prefix, batch - 1)
    reference.control, reference.env_map = replace(control, guidance=guidance), {}
    prefix = reference.plan(seen, seed=0)
    plans = reference.plan(seen, noise=noise, prefix=prefix[:, :length]).clip(*action_bounds(policy, None))
    start = noise[:, 0] if len(noise[0]) == 1 else noise
    fixed = [np.array([*scales.values()], np.float32), start, prefix, np.full(batch, length)]
    return dict(zip(FIXED_INPUTS, fixed, strict=True)) | fed, plans


def _parity(policy: Policy, portable: Portable, control: ControlSettings, graph: bytes) -> float:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    span = policy.actions.span()
    errors = []
    for batch in (1, 3):
        fed, expected = _example(policy, portable, control, batch)
        errors.append(
            np.abs(difference(session.run(None, fed)[0], expected, policy.spec)) / np.where(span > 0, span, 1)
        )
    return float(np.concatenate(errors).max())
