"""The policy: a network with its scaling, its spec and its controller defaults."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import PathLike
from cfg_policy.networks.network import Network
from cfg_policy.networks.pretrained import Pretrained, TextEncoder
from cfg_policy.policy import file
from cfg_policy.policy.observations import as_array, locate
from cfg_policy.policy.planner import Planner
from cfg_policy.policy.reader import Reader, check_finite
from cfg_policy.policy.scaling import Scaler, Standardiser
from cfg_policy.settings import ControlSettings, Guidance, PolicySettings, check_range
from cfg_policy.spec import Input, Selector, Spec, flatten


def noise_generator(seed: int | None) -> np.random.Generator:
    """Planning noise. The key keeps it apart from an environment that got the same seed."""
    seed = None if seed is None else operator.index(seed)
    check_range(0, seed=seed)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0xAC7,)))


class Policy(nn.Module):
    """Raw observations in, actions in the robot's units out."""

    def __init__(self, spec: Spec, settings: PolicySettings, pretrained: Pretrained | None = None) -> None:
        super().__init__()
        self.spec, self.settings = spec, settings
        self.control = ControlSettings()
        self.env_map: dict[str, str] = {}
        self.action_bounds: tuple[list[float], list[float]] | None = None
        self.pretrained = pretrained or Pretrained()
        reads_text = any(item.kind == "text" for item in spec.inputs)
        self.text_encoder = TextEncoder(settings.text_encoder, self.pretrained) if reads_text else None
        keys = [item.selector.key for item in spec.inputs if not item.is_goal]
        self.readers = {
            item.name: Reader(item, self.text_encoder, keys.count(item.selector.key) > 1)
            for item in spec.inputs
        }
        self.actions = Scaler(spec.action_size)
        self.standardisers = nn.ModuleList(Standardiser(item, settings) for item in spec.inputs).eval()
        examples = [
            standardise(self.blank(item, batch=2))
            for item, standardise in zip(spec.inputs, self.standardisers, strict=True)
        ]
        self.network = Network(spec, settings, examples, self.pretrained)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.actions.mean.device

    def blank(self, item: Input, batch: int) -> Tensor:
        """Zeros (batch, frames, *shape), of the type that the input's reader gives."""
        shape = (self.text_encoder.size,) if self.text_encoder and item.kind == "text" else item.shape
        dtype = {"image": torch.uint8, "label": torch.int64}.get(item.kind, torch.float32)
        return torch.zeros(batch, item.frames, *shape, dtype=dtype)

    def blank_arguments(self, planner: Planner, batch: int) -> tuple[Tensor, ...]:
        """Arguments of the planner's shapes, to trace or capture it with."""
        values = (self.blank(item, batch) for item in planner.inputs)
        return torch.from_numpy(planner.weights), torch.zeros(batch, *planner.noise_shape), *values

    def fit_scaling(self, values: Sequence[np.ndarray], actions: np.ndarray) -> None:
        """Per input (steps, *shape), as its reader gives it; actions (steps, action)."""
        self.actions.fit(actions)
        for standardiser, input_values in zip(self.standardisers, values, strict=True):
            cast(Standardiser, standardiser).fit(input_values)

    def control_with(self, **overrides: Any) -> ControlSettings:
        """The controller defaults, with those overrides that are not None."""
        known = [setting.name for setting in fields(ControlSettings)]
        if unknown := [name for name in overrides if name not in known]:
            raise CfgPolicyError(f"{unknown} is not among the control settings: {known}.")
        given = {name: value for name, value in overrides.items() if value is not None}
        if "classifier_guidance" in given:  # it takes the place of a stored scale, not a place on top of it
            given.setdefault("guidance", 1.0)
        if isinstance(given.get("absent"), str):
            given["absent"] = [given["absent"]]
        if isinstance(stored := self.control.guidance, dict) and "absent" in given:
            given.setdefault("guidance", {key: stored[key] for key in stored if key not in given["absent"]})
        return replace(self.control, **given)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No augmentation, dropout or gradients inside; a training that goes on is undisturbed."""
        was_training = self.training
        if was_training:
            self.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            if was_training:
                self.train()

    def plan(
        self,
        observations: Any,
        guidance: Guidance | None = None,
        steps: int | None = None,
        seed: int | None = None,
        noise: Any = None,
        **control: Any,
    ) -> np.ndarray:
        """Plan in eager PyTorch: (batch, history, ...) per key -> (batch, horizon, action).

        Labels, text and goals may leave out the history axis. `noise` (batch, horizon, action) is where
        sampling starts; `seed` gives whatever noise is not given. Other keywords are control settings.
        """
        planner = Planner(self, self.control_with(guidance=guidance, steps=steps, **control))
        flat = flatten(observations)
        places = locate(planner.inputs, flat, self.env_map)
        values = [self._read_history(item, flat, places[item.name]) for item in planner.inputs]
        batches = {item.name: len(value) for item, value in zip(planner.inputs, values, strict=True)}
        if noise is not None:
            noise = as_array(noise, "noise")
            chunk = planner.noise_shape[1:]
            if noise.shape[1:] != chunk:
                raise CfgPolicyError(f"noise must be (batch, {chunk[0]}, {chunk[1]}), not {noise.shape}.")
            check_finite(noise, "noise")
            batches["noise"] = len(noise)
        if len(set(batches.values())) > 1:
            raise CfgPolicyError(f"The batch sizes differ: {batches}.")
        shape = (max(batches.values(), default=1), *planner.noise_shape)
        draws = noise_generator(seed).standard_normal(shape, dtype=np.float32)
        if noise is not None:
            draws[:, 0] = noise
        return self.run(planner, [planner.weights, draws, *values])

    def run(self, planner: Planner, arguments: list[np.ndarray]) -> np.ndarray:
        """The eager runtime: the planner's arguments -> (batch, horizon, action)."""
        with self.evaluating():
            return planner(*(torch.from_numpy(array).to(self.device) for array in arguments)).cpu().numpy()

    def _read_history(self, item: Input, flat: Mapping[str, Any], place: Selector) -> np.ndarray:
        """-> (batch, frames, *shape)."""
        values, history = as_array(flat[place.key], item.name), self.spec.history
        timeless = item.is_goal or item.kind in ("label", "text")
        if timeless and values.ndim == 1 + (len(item.source_shape) if item.is_goal else 0):
            values = values[:, None]
        if values.ndim < 2 or not len(values) or values.shape[1] not in (history, item.frames):
            raise CfgPolicyError(
                f"plan takes '{item.name}' as (batch, {history}, ...), for a history of {history}, "
                f"but it has shape {values.shape}."
            )
        latest = values[:, -item.frames :]
        read = self.readers[item.name](latest.reshape(-1, *latest.shape[2:]), place)
        return read.reshape(len(values), item.frames, *read.shape[1:])

    def save(self, path: PathLike) -> None:
        header = file.Header(
            self.spec,
            self.settings,
            self.control,
            self.env_map,
            self.action_bounds,
            self.pretrained.blueprints,
        )
        file.write(path, header, self.state_dict())

    @classmethod
    def load(cls, path: PathLike) -> "Policy":
        """Open a policy file, or the one in a run's folder, on the CPU."""
        path = file.policy_path(path)
        header, tensors = file.read(path)
        with torch.random.fork_rng(devices=[]):  # initial weights would use up the caller's random numbers
            policy = cls(header.spec, header.settings, Pretrained(header.pretrained))
        expected = policy.state_dict()
        for name in sorted(expected.keys() | tensors.keys()):
            if name not in tensors:
                raise CfgPolicyError(f"{path} is damaged: the tensor '{name}' is missing.")
            if name not in expected or expected[name].shape != tensors[name].shape:
                raise CfgPolicyError(f"{path} does not fit the network that it describes: see '{name}'.")
            if tensors[name].isnan().any():
                raise CfgPolicyError(f"{path} is damaged: the tensor '{name}' holds a NaN.")
        policy.load_state_dict(tensors)
        policy.control, policy.env_map = header.control, header.env_map
        policy.action_bounds = header.action_bounds
        return policy
