"""Environments that start their episodes together and are stepped until each has ended its own.

No episode starts from an autoreset, so each has its own seed and short ones are not favoured.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from cfg_policy.errors import CfgPolicyError
from cfg_policy.evaluation.environments import (
    SUCCESS_KEYS,
    EnvLike,
    env_factory,
    has_members,
    own_step_limit,
    success_in,
)
from cfg_policy.log import log
from cfg_policy.policy.observations import as_array
from cfg_policy.spec import flatten

PROBE_STEPS = 50
Remake = Callable[[], AbstractContextManager["Fleet"]]


class Outcome(NamedTuple):
    """Of one member's step."""

    reward: float
    done: bool
    success: bool | None


class Fleet(ABC):
    observation: dict[str, Any]  # flat keys, each (size, ...)
    tasks: list[Any]  # what each member's latest reset gave as info["task"], or None
    recipe: Callable[[], Remake] | None = None  # gives what makes the same again, in any process
    seeds_members = True  # whether each member takes a seed of its own

    def __init__(self, env: Any, size: int, action_space: Any) -> None:
        if not isinstance(action_space, gym.spaces.Box):
            raise CfgPolicyError(f"The environment's actions must be a Box, not {action_space}.")
        self.size, self.action_space, self.step_limit = size, action_space, own_step_limit(env)
        self.renders = getattr(env, "render_mode", None) == "rgb_array"
        self.frame_rate = getattr(env, "metadata", {}).get("render_fps", 10)

    def probe_renderer(self) -> None:
        """After a reset. A renderer that lacks a library or a screen must not cost the results."""
        try:
            if self.renders:
                self.render(0)
        except Exception as error:  # whatever the environment's graphics library raises
            log.warning(f"The environment cannot render, so there will be no videos: {error}")
            self.renders = False

    @abstractmethod
    def reset(self, seeds: list[int]) -> None:
        """Start an episode in the first len(seeds) members."""

    @abstractmethod
    def step(self, actions: np.ndarray, members: list[int]) -> list[Outcome]:
        """actions (size, *action shape) -> the outcome for each of `members`."""

    @abstractmethod
    def render(self, member: int) -> np.ndarray:
        """-> (rows, columns, 3)."""


class Copies(Fleet):
    """Plain environments. One that has finished is no longer stepped."""

    def __init__(self, envs: list[gym.Env]) -> None:
        super().__init__(envs[0], len(envs), envs[0].action_space)
        self.envs = envs
        self.latest: list[dict[str, np.ndarray]] = []

    def reset(self, seeds: list[int]) -> None:
        starts = [env.reset(seed=seed) for env, seed in zip(self.envs, seeds, strict=False)]
        self.latest = [_arrays(observation) for observation, _ in starts]
        self.latest += self.latest[:1] * (self.size - len(seeds))
        self.tasks = [info.get("task") for _, info in starts]
        self._stack()

    def step(self, actions: np.ndarray, members: list[int]) -> list[Outcome]:
        outcomes = []
        for member in members:
            observation, reward, terminated, truncated, info = self.envs[member].step(actions[member])
            outcomes.append(Outcome(float(reward), done := bool(terminated or truncated), success_in(info)))
            if not done:
                self.latest[member] = _arrays(observation)
        self._stack()
        return outcomes

    def render(self, member: int) -> np.ndarray:
        return as_array(self.envs[member].render(), "frame")

    def _stack(self) -> None:
        self.observation = {key: np.stack([row[key] for row in self.latest]) for key in self.latest[0]}


def _arrays(observation: Any) -> dict[str, np.ndarray]:
    return {key: as_array(value, key) for key, value in flatten(observation).items()}


class Vectorised(Fleet):
    """A ready vector environment, of arrays or of tensors, in any autoreset mode."""

    def __init__(self, env: Any) -> None:
        super().__init__(env, env.num_envs, env.single_action_space)
        self.env, self.seeds_members = env, has_members(env)
        if not self.seeds_members:
            log.warning(
                "This vector environment has one seed for all members: starts depend on their number."
            )
        mode = getattr(env, "metadata", {}).get("autoreset_mode")
        self.resets_itself = (
            getattr(getattr(env, "unwrapped", env), "autoreset_mode", mode) != AutoresetMode.DISABLED
        )

    def reset(self, seeds: list[int]) -> None:
        padded = seeds + seeds[-1:] * (self.size - len(seeds))
        nested, info = self.env.reset(seed=padded if self.seeds_members else seeds[0])
        observation, self.tasks = flatten(nested), list(info.get("task", ()))
        self.device = next((v.device for v in observation.values() if isinstance(v, torch.Tensor)), None)
        self.observation = {key: values.copy() for key, values in _arrays(observation).items()}

    def step(self, actions: np.ndarray, members: list[int]) -> list[Outcome]:
        given = actions if self.device is None else torch.from_numpy(actions).to(self.device)
        observation, rewards, terminated, truncated, info = self.env.step(given)
        rewards = as_array(rewards, "reward")
        done = np.logical_or(as_array(terminated, "terminated"), as_array(truncated, "truncated"))
        if done.any() and not self.resets_itself:
            observation, _ = self.env.reset(options={"reset_mask": done})
        going = [member for member in members if not done[member]]
        for key, values in _arrays(observation).items():
            self.observation[key][going] = values[going]
        # After a reset in the same step, the top level describes the next episode.
        final = info.get("final_info")
        return [
            Outcome(float(rewards[i]), bool(done[i]), _success(final if final and done[i] else info, i))
            for i in members
        ]

    def render(self, member: int) -> np.ndarray:
        return as_array(self.env.render()[member], "frame")


def _success(info: Mapping[str, Any], member: int) -> bool | None:
    said = [key for key in SUCCESS_KEYS if key in info and (f"_{key}" not in info or info[f"_{key}"][member])]
    return success_in({key: info[key][member] for key in said})


@contextmanager
def open_fleet(env: EnvLike, kwargs: Mapping[str, Any], size: int, filmed: bool) -> Iterator[Fleet]:
    """Up to `size` environments. Those made here are closed afterwards; the user's own stay open."""
    with ExitStack() as stack:
        envs: list[Any] = [env]
        if isinstance(env, str | type) or not hasattr(env, "step"):
            make = env_factory(env, kwargs, filmed)
            envs = []
            while not envs or (len(envs) < size and not _is_vector(envs[0])):
                envs.append(make())
                stack.callback(envs[-1].close)
            if len(envs) > 1 and envs[0] is envs[1]:
                raise CfgPolicyError("The factory must make a new environment at each call.")
        elif kwargs:
            raise CfgPolicyError("env_kwargs cannot reach an environment that is already made.")
        fleet = Vectorised(envs[0]) if _is_vector(envs[0]) else Copies(envs)
        if isinstance(env, str) and isinstance(fleet, Copies):
            fleet.recipe = lambda: partial(_reopen, env, kwargs, size, filmed, _behaviour(envs[0]))
        yield fleet


@contextmanager
def _reopen(env: str, kwargs: Mapping[str, Any], size: int, filmed: bool, behaviour: str) -> Iterator[Fleet]:
    with open_fleet(env, kwargs, size, filmed) as fleet:
        # The user's script may have registered it in another way, or changed its module.
        if not isinstance(fleet, Copies) or _behaviour(fleet.envs[0]) != behaviour:
            raise CfgPolicyError(f"{env} is another environment in this process.")
        yield fleet


def _behaviour(env: Any) -> str:
    """A digest of how an environment is registered, and of what some fixed actions do in it."""
    digest = hashlib.sha256(repr(getattr(getattr(env, "unwrapped", None), "spec", None)).encode())
    env.reset(seed=0)
    space = env.action_space
    for action in np.random.default_rng(0).uniform(-1, 1, (PROBE_STEPS, *space.shape)):
        observation, reward, *ends, info = env.step(action.clip(space.low, space.high).astype(space.dtype))
        digest.update(repr((float(reward), ends, success_in(info))).encode())
        for values in _arrays(observation).values():
            digest.update(repr(values).encode() if values.dtype.hasobject else values.tobytes())
        if any(ends):
            break
    return digest.hexdigest()


def _is_vector(env: Any) -> bool:
    return hasattr(env, "num_envs") and hasattr(env, "single_action_space")
