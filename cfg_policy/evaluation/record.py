"""Records a scripted demonstrator, or a policy."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import trange

from cfg_policy.data.episodes import SUCCESS, Demos, Episode, as_demos
from cfg_policy.data.zarr_writer import write_demos
from cfg_policy.errors import CfgPolicyError
from cfg_policy.evaluation.environments import STEP_CAP, env_factory, load, own_step_limit, success_in
from cfg_policy.evaluation.results import Result
from cfg_policy.files import PathLike
from cfg_policy.policy.observations import locate
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import RecordSettings
from cfg_policy.spec import Selector, flatten


def record(path: PathLike, settings: RecordSettings, overwrite: bool = False) -> Path:
    """Record straight to disk."""
    with _recording(settings) as (episodes, column_names, period):
        return write_demos(path, episodes, column_names, period, overwrite)


def record_in_memory(settings: RecordSettings) -> Demos:
    with _recording(settings) as (episodes, column_names, period):
        return replace(as_demos(episodes), column_names=column_names, control_period=period)


def record_policy(
    path: Path, policy: Policy, roll_out: Callable[..., Result], seeds: range, at_once: int
) -> Path:
    """Ordinary demonstrations of what the policy senses. `roll_out(seeds, keep=keys)` runs it."""
    inputs = policy.spec.sensed()
    mapped = {Selector.parse(place).key for place in policy.env_map.values()}
    keys = sorted({"", *mapped, *(key for item in inputs for key in (item.name, item.selector.key))})

    def episodes() -> Iterator[Episode]:
        for first in trange(0, len(seeds), at_once, desc="Rolling out", leave=False):
            for rollout in roll_out(seeds[first : first + at_once], keep=keys).per_episode:
                seen, actions, rewards = zip(*rollout.steps, strict=True)
                observations = {}
                for item, place in zip(inputs, locate(inputs, seen[0], policy.env_map).values(), strict=True):
                    values = np.array([step[place.key] for step in seen])
                    values = values[:, place.columns(values.shape[1])] if place.pieces else values
                    is_whole = not item.is_goal and (
                        not item.selector.pieces
                        or (values.shape[1:] == item.source_shape and not place.pieces)
                    )
                    observations[item.selector.key if is_whole else item.own_key] = values
                yield Episode(
                    observations, np.array(actions), np.array(rewards), {SUCCESS: bool(rollout.success)}
                )

    return write_demos(path, episodes(), control_period=policy.spec.control_period)


@contextmanager
def _recording(settings: RecordSettings) -> Iterator[tuple[Iterator[Episode], dict, float | None]]:
    """`demonstrator(env, rng, **kwargs)` is called after each reset, and gives observation -> action."""
    with env_factory(settings.env, settings.env_kwargs, filmed=False)() as env:
        name = settings.demonstrator or env.metadata.get("demonstrator")
        if name is None:
            raise CfgPolicyError(f"{settings.env} has no demonstrator. Name one, as module:function.")
        period = getattr(env.unwrapped, "control_period", None)
        yield _episodes(env, load(name), settings), env.metadata.get("column_names", {}), period


def _episodes(env: gym.Env, demonstrator: Callable[..., Any], settings: RecordSettings) -> Iterator[Episode]:
    assert settings.episodes is not None
    limit = settings.max_steps or own_step_limit(env) or STEP_CAP
    for seed in trange(settings.seed, settings.seed + settings.episodes, desc="Recording", unit="episode"):
        observation, _ = env.reset(seed=seed)
        try:
            act = demonstrator(env, np.random.default_rng([seed, 1]), **settings.demonstrator_kwargs)
        except TypeError as error:
            raise CfgPolicyError(f"Cannot make the demonstrator: {error}") from error
        seen, actions, rewards, succeeded = [], [], [], False
        for _ in range(limit):
            seen.append(copy.deepcopy(flatten(observation)))
            action = act(observation)
            actions.append(np.array(action).ravel())
            observation, reward, terminated, truncated, info = env.step(action)
            rewards.append(reward)
            succeeded = succeeded or bool(success_in(info))
            if terminated or truncated:
                break
        observations = {key or "state": np.array([step[key] for step in seen]) for key in seen[0]}
        yield Episode(observations, np.array(actions), np.array(rewards), {SUCCESS: succeeded})
