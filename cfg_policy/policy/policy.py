"""The policy: a network with its scaling, its spec and its controller defaults."""

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import PathLike
from cfg_policy.networks.network import Network
from cfg_policy.networks.pretrained import Pretrained, TextEncoder
from cfg_policy.policy import file
from cfg_policy.policy.actions import ActionSpace
from cfg_policy.policy.description import Description
from cfg_policy.policy.observations import as_array, locate
from cfg_policy.policy.planner import Planner
from cfg_policy.policy.reader import check_finite
from cfg_policy.policy.scaling import Standardiser
from cfg_policy.settings import Guidance, PolicySettings, check_range
from cfg_policy.spec import Input, Selector, Spec, flatten


def noise_generator(seed: int | None) -> np.random.Generator:
    """Planning noise. The key keeps it apart from an environment that got the same seed."""
    seed = None if seed is None else operator.index(seed)
    check_range(0, seed=seed)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0xAC7,)))


class Request(NamedTuple):
    """All that one batch of plans depends on."""

    noise: np.ndarray  # (batch, draws, horizon, size)
    prefix: np.ndarray  # (batch, horizon, action)
    committed: np.ndarray  # (batch,): how many rows of the prefix count
    values: list[np.ndarray]  # per input, (batch, frames, *shape), as its reader gives it


def _numbers(given: Any, name: str) -> np.ndarray:
    values = np.atleast_1d(as_array(given, name))
    if values.dtype.kind not in "iuf":
        raise CfgPolicyError(f"{name} must hold numbers, not values of type {values.dtype}.")
    check_finite(values, name)
    return values


class Policy(nn.Module, Description):
    """Raw observations in, actions in the robot's units out."""

    def __init__(self, spec: Spec, settings: PolicySettings, pretrained: Pretrained | None = None) -> None:
        nn.Module.__init__(self)
        Description.__init__(self, spec)
        self.settings = settings
        self.pretrained = pretrained or Pretrained()
        reads_text = any(item.kind == "text" for item in spec.inputs)
        self.text_encoder = TextEncoder(settings.text_encoder, self.pretrained) if reads_text else None
        self.actions = ActionSpace(spec)
        self.standardisers = nn.ModuleList(Standardiser(item, settings) for item in spec.inputs).eval()
        examples = [
            standardise(self.blank(item, batch=2))
            for item, standardise in zip(spec.inputs, self.standardisers, strict=True)
        ]
        self.network = Network(spec, self.actions.coordinates.size, settings, examples, self.pretrained)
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
        noise, committed = torch.zeros(batch, *planner.noise_shape), torch.zeros(batch, dtype=torch.int64)
        prefix = torch.zeros(batch, self.spec.horizon, self.spec.action_size)
        return torch.from_numpy(planner.weights), noise, prefix, committed, *values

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

    def embed(self, texts: np.ndarray) -> np.ndarray:
        """Strings (...) -> their embeddings (..., size)."""
        assert self.text_encoder is not None
        return np.stack([self.text_encoder(text).numpy() for text in texts.flat]).reshape(*texts.shape, -1)

    def plan(
        self,
        observations: Any,
        guidance: Guidance | None = None,
        steps: int | None = None,
        seed: int | None = None,
        noise: Any = None,
        prefix: Any = None,
        **control: Any,
    ) -> np.ndarray:
        """Plan in eager PyTorch: (batch, history, ...) per key -> (batch, horizon, action).

        Labels, text and goals may leave out the history axis. `noise` (batch, horizon, action) is where
        sampling starts; `seed` gives whatever noise is not given. The plan begins with the committed actions
        in `prefix` (batch, length, action), and continues them. Other keywords are control settings.
        """
        planner = Planner(self, self.control_with(guidance=guidance, steps=steps, **control))
        flat = flatten(observations)
        request = self.request(planner, flat, locate(planner.inputs, flat, self.env_map), seed, noise, prefix)
        return self.run(planner, self.arguments(planner, request))

    def request(
        self,
        planner: Planner,
        flat: Mapping[str, Any],
        places: Mapping[str, Selector],
        seed: int | None,
        noise: Any,
        prefix: Any,
    ) -> Request:
        """`plan`'s arguments, checked and read."""
        spec = self.spec
        values = [self._read_history(item, flat, places[item.name]) for item in planner.inputs]
        batches = {item.name: len(value) for item, value in zip(planner.inputs, values, strict=True)}
        if noise is not None:
            noise = _numbers(noise, "noise")
            chunk = planner.noise_shape[1:]
            if noise.shape[1:] not in (chunk, planner.noise_shape):
                raise CfgPolicyError(f"noise must be (batch, {chunk[0]}, {chunk[1]}), not {noise.shape}.")
            batches["noise"] = len(noise)
        if prefix is not None:
            prefix = _numbers(prefix, "prefix")
            if prefix.ndim != 3 or prefix.shape[1] > spec.horizon or prefix.shape[2] != spec.action_size:
                raise CfgPolicyError(
                    f"prefix must be (batch, at most {spec.horizon}, {spec.action_size}), not {prefix.shape}."
                )
            batches["prefix"] = len(prefix)
        if len(set(batches.values())) > 1:
            raise CfgPolicyError(f"The batch sizes differ: {batches}.")
        batch = max(batches.values(), default=1)
        draws = noise_generator(seed).standard_normal((batch, *planner.noise_shape), dtype=np.float32)
        if noise is not None:
            draws[:, : noise.shape[1] if noise.ndim == 4 else 1] = noise.reshape(batch, -1, *draws.shape[2:])
        padded, length = np.zeros((batch, spec.horizon, spec.action_size), np.float32), 0
        if prefix is not None:
            length = prefix.shape[1]
            padded[:, :length] = prefix
        return Request(draws, padded, np.full(batch, length), values)

    def arguments(self, planner: Planner, request: Request) -> list[np.ndarray]:
        """What the planner, or a graph made from it, is called with."""
        values = [self.embed(value) if value.dtype == object else value for value in request.values]
        return [planner.weights, request.noise, request.prefix, request.committed, *values]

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
            self.demonstrated,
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
        policy.action_bounds, policy.demonstrated = header.action_bounds, header.demonstrated
        return policy
