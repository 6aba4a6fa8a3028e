"""The controller: one observation in, one action out, at every tick."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from cfg_policy.control.cuda_graph import CudaGraph
from cfg_policy.control.onnx_graph import OnnxGraph
from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import PathLike
from cfg_policy.log import log
from cfg_policy.policy.observations import as_array, locate
from cfg_policy.policy.planner import Planner
from cfg_policy.policy.policy import Policy, noise_generator
from cfg_policy.policy.reader import LARGEST
from cfg_policy.settings import Guidance, Runtime, check_range
from cfg_policy.spec import flatten


class Controller:
    """Keeps each robot's history and queue of actions, and plans when a queue runs out.

    With `num_envs`, observations and actions have a leading batch axis. `action_space` is a Box whose bounds
    replace those in the policy file. Other keywords are control settings; the policy file has the defaults.
    """

    def __init__(
        self,
        policy: Policy | PathLike,
        guidance: Guidance | None = None,
        replan_every: int | None = None,
        *,
        num_envs: int | None = None,
        device: str | torch.device | None = None,
        runtime: Runtime = "auto",
        action_space: Any = None,
        **control: Any,
    ) -> None:
        check_range(1, num_envs=num_envs)
        policy = policy if isinstance(policy, Policy) else Policy.load(policy)
        self.control = policy.control_with(guidance=guidance, replan_every=replan_every, **control)
        self.num_envs, batch = num_envs, num_envs or 1
        self.replan_every = queue_length(policy.spec.horizon, self.control.replan_every, self.control.lead)
        self._bounds = action_bounds(policy, action_space)
        self.policy = _on_device(policy, device)
        self._planner = Planner(self.policy, self.control)
        self.runtime = _choose_runtime(runtime, self.policy, self._planner, batch)

        self._histories = [policy.blank(item, batch).numpy() for item in self._planner.inputs]
        self._queue = np.zeros((batch, self.replan_every, policy.spec.action_size), dtype=np.float32)
        self._members = np.arange(batch)
        self._taken = np.full(batch, self.replan_every)
        self._fresh = np.ones(batch, dtype=bool)
        self._generators = [noise_generator(None) for _ in range(batch)]

    def reset(self, seed: int | Sequence[int | None] | None = None, mask: Any = None) -> None:
        """Start an episode, for all members or for those where `mask` (num_envs,) is true.

        As in Gymnasium, one seed gives member i the seed `seed + i`, and no seed lets its noise run on.
        """
        batch = len(self._members)
        chosen = self._members if mask is None else np.flatnonzero(self._mask(mask, "mask"))
        if seed is not None:
            seeds = [int(seed) + i for i in range(batch)] if isinstance(seed, int | np.integer) else seed
            if len(seeds) != batch:
                raise CfgPolicyError(f"Give one seed, or one for each of {batch} members, not {len(seeds)}.")
            for member in chosen.tolist():
                if seeds[member] is not None:
                    self._generators[member] = noise_generator(seeds[member])
        self._fresh[chosen] = True
        self._taken[chosen] = self.replan_every

    def act(self, observation: Any, active: Any = None) -> np.ndarray:
        """The observation as the environment gave it -> the action, (action,) or (num_envs, action).

        Members for which `active` (num_envs,) is false do not plan: they repeat their last action.
        """
        moving = True if active is None else self._mask(active, "active")
        for history, frame in zip(self._histories, self._read(observation), strict=True):
            history[:, :-1] = history[:, 1:]
            history[:, -1] = frame
        due = np.flatnonzero((self._taken == self.replan_every) & moving)
        if len(due):
            self._plan(due)
        self._taken += moving
        actions = self._queue[self._members, self._taken - 1]
        return actions if self.num_envs else actions[0]

    def _mask(self, mask: Any, name: str) -> np.ndarray:
        mask = np.atleast_1d(as_array(mask, name))
        if mask.shape != self._members.shape or not np.isin(mask, (0, 1)).all():
            raise CfgPolicyError(f"{name} must be {len(self._members)} booleans, one a member, not {mask}.")
        return mask.astype(bool)

    def _read(self, observation: Any) -> list[np.ndarray]:
        """Per input, (batch, *shape). All are checked before any is kept."""
        flat = flatten(observation)
        frames = []
        for name, place in locate(self._planner.inputs, flat, self.policy.env_map).items():
            values = as_array(flat[place.key], name)
            if self.num_envs is None:
                values = values[None]
            elif values.shape[:1] != (self.num_envs,):
                raise CfgPolicyError(
                    f"'{name}' has shape {values.shape}, but must start with num_envs = {self.num_envs}."
                )
            frames.append(self.policy.readers[name](values, place))
        return frames

    def _plan(self, due: np.ndarray) -> None:
        if self._fresh.any():  # before an episode's start, its first observation repeats
            for history in self._histories:
                history[self._fresh] = history[self._fresh, -1:]
            self._fresh[due] = False
        noise = np.empty((len(due), *self._planner.noise_shape), dtype=np.float32)
        for row, member in enumerate(due):
            self._generators[member].standard_normal(dtype=np.float32, out=noise[row])
        chunks = self.runtime([self._planner.weights, noise, *(history[due] for history in self._histories)])
        if not np.isfinite(chunks).all():
            raise CfgPolicyError("The plan is not finite, so no command is given. Is the policy damaged?")
        lead = self.control.lead
        self._queue[due] = chunks[:, lead : lead + self.replan_every].clip(*self._bounds)
        self._taken[due] = 0


def queue_length(horizon: int, replan_every: int | None, lead: int) -> int:
    length = replan_every or max(1, horizon // 2)
    if length + lead > horizon:
        raise CfgPolicyError(f"replan_every ({length}) plus lead ({lead}) exceeds the horizon ({horizon}).")
    return length


def action_bounds(policy: Policy, space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest action that the environment takes: two of (action,), always finite."""
    size = policy.spec.action_size
    bounds = policy.action_bounds or ([-LARGEST] * size, [LARGEST] * size)
    if space is not None:
        if not hasattr(space, "low") or space.low.size != size:
            raise CfgPolicyError(f"The policy gives {size} numbers per action, which do not fit {space}.")
        bounds = (space.low, space.high)
    low, high = (np.clip(np.ravel(bound).astype(np.float64), -LARGEST, LARGEST) for bound in bounds)
    # Rounding to float32 must not carry a bound outwards.
    low32, high32 = low.astype(np.float32), high.astype(np.float32)
    return np.nextafter(low32, np.where(low32 < low, high32, low32)), np.nextafter(
        high32, np.where(high32 > high, low32, high32)
    )


def _on_device(policy: Policy, device: str | torch.device | None) -> Policy:
    """The policy itself, or a copy of it: the caller's stays where it is."""
    if device is None:
        device = "cuda" if policy.device.type == "cpu" and torch.cuda.is_available() else policy.device
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise CfgPolicyError(f"'{device}' is not a device. Give one like 'cpu' or 'cuda:0'.") from error
    if device.type == "cuda" and not torch.cuda.is_available():
        raise CfgPolicyError("The device is cuda, but PyTorch finds none here. Leave it out, or give 'cpu'.")
    return policy if device == policy.device else copy.deepcopy(policy).to(device)


def _choose_runtime(
    runtime: Runtime, policy: Policy, planner: Planner, batch: int
) -> Callable[[list[np.ndarray]], np.ndarray]:
    if runtime not in ("auto", "eager"):
        raise CfgPolicyError(f"runtime must be 'auto' or 'eager', not {runtime!r}.")
    graphs: dict[str, Any] = {"cpu": OnnxGraph, "cuda": CudaGraph}
    # Classifier guidance needs autograd, which neither graph has.
    if runtime == "auto" and policy.device.type in graphs and not planner.steering:
        try:
            return graphs[policy.device.type](policy, planner, batch)
        except Exception as error:  # the exporter, ONNX Runtime and CUDA each have exceptions of their own
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            log.warning(
                f"This network does not compile to one graph, so it runs eagerly, and slower: {cause}"
            )
    return partial(policy.run, planner)
