"""Plays one episode in each member of a fleet."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from cfg_policy.control.controller import Controller
from cfg_policy.errors import CfgPolicyError
from cfg_policy.evaluation.fleet import Fleet
from cfg_policy.evaluation.results import Rollout
from cfg_policy.evaluation.video import Video
from cfg_policy.policy.observations import as_array
from cfg_policy.policy.policy import Policy
from cfg_policy.spec import Selector


def traced(fleet: Fleet, trace: Selector) -> np.ndarray:
    """The traced columns of the present observation: (size, 2)."""
    values = as_array(fleet.observation.get(trace.key, ()), trace.key)
    if values.ndim != 2 or len(trace.columns(values.shape[1])) != 2:
        raise CfgPolicyError(
            f"evaluation.trace, '{trace}', must be two columns of {list(fleet.observation)}."
        )
    return values[:, trace.columns(values.shape[1])]


class Waves:
    """With `scene`, all episodes start from that seed, and only their noise differs.

    `films` has a path for each seed to film. With `keep`, an episode holds its steps, with those keys.
    """

    def __init__(
        self,
        policy: Policy,
        fleet: Fleet,
        limit: int,
        films: Mapping[int, Path],
        scene: int | None,
        trace: Selector | None,
        keep: Sequence[str],
        **control: Any,
    ) -> None:
        self.controller = Controller(policy, num_envs=fleet.size, action_space=fleet.action_space, **control)
        self.fleet, self.limit, self.films = fleet, limit, films
        self.scene, self.trace, self.keep = scene, trace, keep
        self.on_finished: Callable[[], object] = lambda: None

    def __call__(self, seeds: Sequence[int]) -> list[Rollout]:
        fleet, seeds = self.fleet, [int(seed) for seed in seeds]
        fleet.reset(seeds if self.scene is None else [self.scene] * len(seeds))
        self.controller.reset([*seeds, *[None] * (fleet.size - len(seeds))])
        wave = [Rollout(seed) for seed in seeds]
        for episode, task in zip(wave, fleet.tasks, strict=False):
            episode.task = task if isinstance(task, str) else None
        active = np.arange(fleet.size) < len(wave)
        with ExitStack() as stack:
            videos = {
                member: stack.enter_context(closing(Video(self.films[seed], fleet.frame_rate)))
                for member, seed in enumerate(seeds)
                if seed in self.films
            }
            for _ in range(self.limit):
                if not (members := np.flatnonzero(active).tolist()):
                    break
                for member in videos.keys() & members:
                    videos[member].add(fleet.render(member))
                self._step(wave, members, active)
        return wave

    def _step(self, wave: list[Rollout], members: list[int], active: np.ndarray) -> None:
        fleet, space = self.fleet, self.fleet.action_space
        if self.trace is not None:
            for member, point in zip(members, traced(fleet, self.trace)[members], strict=True):
                wave[member].path.append(point)
        actions = self.controller.act(fleet.observation, active).clip(space.low.ravel(), space.high.ravel())
        seen = {key: fleet.observation[key].copy() for key in self.keep if key in fleet.observation}
        outcomes = fleet.step(actions.astype(space.dtype).reshape(-1, *space.shape), members)
        for member, (reward, done, success) in zip(members, outcomes, strict=True):
            episode = wave[member]
            if self.keep:
                episode.steps.append(
                    ({key: rows[member] for key, rows in seen.items()}, actions[member], reward)
                )
            episode.length += 1
            episode.total_reward += reward
            episode.max_reward = max(episode.max_reward, reward)
            if success is not None:
                episode.success = episode.success or success
            if done:
                episode.ended, active[member] = True, False
                self.on_finished()
