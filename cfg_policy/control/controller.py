"""The controller: one observation in, one action out, at every tick."""

from collections.abc import Sequence
from typing import Any, Protocol, Self

import numpy as np

from cfg_policy.control.history import History
from cfg_policy.control.runtimes import Device, LocalPlanner
from cfg_policy.control.timeline import Timeline
from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import PathLike
from cfg_policy.policy.description import Description
from cfg_policy.policy.observations import as_array
from cfg_policy.policy.policy import Policy, Request, noise_generator
from cfg_policy.policy.reader import LARGEST
from cfg_policy.settings import Guidance, Runtime, check_range

PolicyLike = Policy | PathLike


class Plans(Protocol):
    """Where plans come from: this process, or a server."""

    noise_shape: tuple[int, int, int]

    @property
    def policy(self) -> Description: ...
    def __call__(self, request: Request) -> np.ndarray: ...
    def close(self) -> None: ...


class Controller:
    """Keeps each robot's history and plan, and plans again every few ticks.

    `policy` may also be a path, or a server's ws:// address. With `num_envs`, observations and actions have
    a leading batch axis. `action_space` is a Box whose bounds replace those in the policy file. `delay`
    simulates a planner that takes that many ticks. Other keywords are control settings.
    """

    def __init__(
        self,
        policy: PolicyLike,
        guidance: Guidance | None = None,
        replan_every: int | None = None,
        *,
        num_envs: int | None = None,
        device: Device = None,
        runtime: Runtime = "auto",
        threads: int | None = None,
        action_space: Any = None,
        delay: int = 0,
        api_key: str | None = None,
        **control: Any,
    ) -> None:
        check_range(1, num_envs=num_envs, threads=threads)
        check_range(0, 10_000, delay=delay)
        self.num_envs, self.delay, batch = num_envs, int(delay), num_envs or 1
        control |= {"guidance": guidance, "replan_every": replan_every}
        self.plans: Plans
        if isinstance(policy, str) and policy.startswith(("ws://", "wss://")):
            from cfg_policy.control.client import RemotePlanner

            self.plans = RemotePlanner(policy, api_key, control)
        else:
            local = as_policy(policy)
            self.plans = LocalPlanner(local, local.control_with(**control), batch, device, runtime, threads)
        self.policy = self.plans.policy
        self.control = self.policy.control_with(**control)
        self._timeline = Timeline(self.policy.spec, self.control, batch, self.delay)
        self.replan_every = max(self._timeline.replan_every, self.delay)  # one plan is made at a time
        self._bounds = action_bounds(self.policy, action_space)

        self._history = History(self.policy, self.policy.spec.sensed(self.control.absent), num_envs)
        self._fresh = np.ones(batch, dtype=bool)
        self._generators = [noise_generator(None) for _ in range(batch)]
        # Where plans follow each other closely, a tick keeps its noise, or the commands would jitter.
        self._keeps_noise = self.control.continuity and self.replan_every < self._timeline.commit
        self._noise = np.zeros((batch, *self.plans.noise_shape), dtype=np.float32)
        self._timeline.age[:] = self.replan_every

    def reset(self, seed: int | Sequence[int | None] | None = None, mask: Any = None) -> None:
        """Start an episode, for all members or for those where `mask` (num_envs,) is true.

        As in Gymnasium, one seed gives member i the seed `seed + i`, and no seed lets its noise run on.
        """
        batch = len(self._fresh)
        chosen = np.arange(batch) if mask is None else np.flatnonzero(self._mask(mask, "mask"))
        if seed is not None:
            seeds = [int(seed) + i for i in range(batch)] if isinstance(seed, int | np.integer) else seed
            if len(seeds) != batch:
                raise CfgPolicyError(f"Give one seed, or one for each of {batch} members, not {len(seeds)}.")
            for member in chosen.tolist():
                if seeds[member] is not None:
                    self._generators[member] = noise_generator(seeds[member])
        self._fresh[chosen] = True
        self._timeline.expire(chosen, self.replan_every)

    def act(self, observation: Any, active: Any = None) -> np.ndarray:
        """The observation as the environment gave it -> the action, (action,) or (num_envs, action).

        Members for which `active` (num_envs,) is false do not plan: they repeat their last action.
        """
        moving = True if active is None else self._mask(active, "active")
        self._history.push(self._history.read(observation))
        (due,) = ((self._timeline.age >= self.replan_every) & moving).nonzero()
        if len(due):
            delays = np.where(self._fresh[due], 0, self.delay)  # a robot waits for its first plan
            self._timeline.adopt(due, self._plan(self._request(due, self.delay)), delays)
            self._fresh[due] = False
        actions = self._timeline.take(moving)
        return actions if self.num_envs else actions[0]

    @property
    def chunks(self) -> np.ndarray:
        """Each member's latest plan: (num_envs or 1, horizon, action)."""
        return self._timeline.rows[:, : self.policy.spec.horizon].copy()

    @property
    def plan_age(self) -> np.ndarray:
        """Per member, the ticks from the observation that its latest plan was made on to the latest one."""
        return self._timeline.age - 1

    def close(self) -> None:
        self.plans.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _mask(self, mask: Any, name: str) -> np.ndarray:
        mask = np.atleast_1d(as_array(mask, name))
        if mask.shape != self._fresh.shape or not (mask.dtype == bool or np.isin(mask, (0, 1)).all()):
            raise CfgPolicyError(f"{name} must be {len(self._fresh)} booleans, one a member, not {mask}.")
        return mask.astype(bool)

    def _request(self, due: np.ndarray, delay: int) -> Request:
        if (fresh := self._fresh[due]).any():
            self._history.start(due[fresh])
        noise = np.empty((len(due), *self.plans.noise_shape), dtype=np.float32)
        for row, member in enumerate(due):
            self._generators[member].standard_normal(dtype=np.float32, out=noise[row])
        if self._keeps_noise:
            for row, member in enumerate(due):
                if not fresh[row] and (age := self._timeline.age[member]) < noise.shape[2]:
                    noise[row, :, :-age] = self._noise[member, :, age:]
            self._noise[due] = noise
        prefix, committed = self._timeline.prefix(due, delay)
        return Request(noise, prefix, np.where(fresh, 0, committed), self._history.of(due))

    def _plan(self, request: Request) -> np.ndarray:
        low, high = self._bounds
        return np.minimum(np.maximum(self.plans(request), low), high)


def as_policy(policy: PolicyLike) -> Policy:
    return policy if isinstance(policy, Policy) else Policy.load(policy)


def action_bounds(policy: Description, space: Any) -> tuple[np.ndarray, np.ndarray]:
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
    low32 = np.nextafter(low32, np.where(low32 < low, high32, low32))
    return low32, np.nextafter(high32, np.where(high32 > high, low32, high32))
