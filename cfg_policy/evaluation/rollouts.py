"""Runs a policy in an environment."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from cfg_policy.control.controller import Controller, as_policy
from cfg_policy.errors import CfgPolicyError
from cfg_policy.evaluation.environments import STEP_CAP, EnvLike
from cfg_policy.evaluation.fleet import Fleet, open_fleet
from cfg_policy.evaluation.results import Result, Rollout, guidance_label
from cfg_policy.evaluation.video import Video
from cfg_policy.files import PathLike
from cfg_policy.log import log
from cfg_policy.policy.observations import as_array
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import EvaluationSettings, Guidance, check_range
from cfg_policy.spec import Selector, check_names


def evaluate(
    policy: Policy | PathLike,
    env: EnvLike,
    episodes: int = EvaluationSettings.episodes,
    seed: int = 0,
    guidance: Guidance | None = None,
    *,
    parallel: int = EvaluationSettings.parallel,
    env_kwargs: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    video_folder: PathLike | None = None,
    videos: int = EvaluationSettings.videos,
    **control: Any,
) -> Result:
    """Run one episode for each seed from `seed` on. The seed fixes both its start and its noise.

    `env` is an id, a factory, 'module:function', or a ready plain or vector environment. With a
    `video_folder`, the first episodes are filmed. Other keywords go to the Controller.
    """
    check_range(1, episodes=episodes, parallel=parallel, max_steps=max_steps)
    check_range(0, seed=seed, videos=videos)
    policy = as_policy(policy)
    check_names("env_map", policy.env_map, policy.spec.names)
    seeds = range(seed, seed + episodes)
    with open_fleet(env, env_kwargs or {}, min(parallel, episodes), filmed=video_folder is not None) as fleet:
        films = {}
        if video_folder is not None:
            fleet.reset([seed])
            fleet.probe_renderer()
            if not fleet.renders:
                raise CfgPolicyError("Videos need an environment that renders, with render_mode 'rgb_array'.")
            films = video_paths(Path(video_folder).expanduser(), seeds[:videos])
        return roll_out(policy, fleet, seeds, max_steps, films=films, guidance=guidance, **control)


def video_paths(folder: Path, seeds: Sequence[int]) -> dict[int, Path]:
    return {seed: folder / f"seed-{seed}.mp4" for seed in seeds}


def traced(fleet: Fleet, trace: Selector) -> np.ndarray:
    """The traced columns of the present observation: (size, 2)."""
    values = as_array(fleet.observation.get(trace.key, ()), trace.key)
    if values.ndim != 2 or len(trace.columns(values.shape[1])) != 2:
        raise CfgPolicyError(
            f"evaluation.trace, '{trace}', must be two columns of {list(fleet.observation)}."
        )
    return values[:, trace.columns(values.shape[1])]


def roll_out(
    policy: Policy,
    fleet: Fleet,
    seeds: Sequence[int],
    max_steps: int | None,
    *,
    films: Mapping[int, Path] | None = None,
    scene: int | None = None,
    trace: Selector | None = None,
    keep: Sequence[str] = (),
    **control: Any,
) -> Result:
    """One episode per seed. With `scene`, all start from that seed, and only their noise differs.

    With `keep`, each episode holds its steps, with those keys of the observation.
    """
    controller = Controller(policy, num_envs=fleet.size, action_space=fleet.action_space, **control)
    guidance = 1.0 if controller.control.guidance is None else controller.control.guidance
    result = Result(guidance, [Rollout(int(seed)) for seed in seeds], list((films or {}).values()))
    limit, cut_short = max_steps or fleet.step_limit or STEP_CAP, 0
    title = f"Guidance {guidance_label(guidance)}"
    with tqdm(total=len(seeds), desc=title, unit="episode", leave=False) as progress:
        for first in range(0, len(seeds), fleet.size):
            wave = result.per_episode[first : first + fleet.size]
            own_seeds = [episode.seed for episode in wave]
            fleet.reset(own_seeds if scene is None else [scene] * len(wave))
            controller.reset([*own_seeds, *[None] * (fleet.size - len(wave))])
            for episode, task in zip(wave, fleet.tasks, strict=False):
                episode.task = task if isinstance(task, str) else None
            cut_short += _run_wave(controller, fleet, wave, limit, films or {}, trace, keep, progress)
    if cut_short and not max_steps:
        log.warning(f"{cut_short} episodes were stopped after {limit} steps. Set max_steps to change that.")
    if result.successes is not None:  # an environment may speak of success only when there is one
        for episode in result.per_episode:
            episode.success = bool(episode.success)
    return result


def _run_wave(
    controller: Controller,
    fleet: Fleet,
    wave: list[Rollout],
    limit: int,
    films: Mapping[int, Path],
    trace: Selector | None,
    keep: Sequence[str],
    progress: tqdm,
) -> int:
    """Fill in the wave's episodes, and return how many reached the limit unfinished."""
    active = np.arange(fleet.size) < len(wave)
    space = fleet.action_space
    with ExitStack() as stack:
        videos = {
            member: stack.enter_context(closing(Video(films[episode.seed], fleet.frame_rate)))
            for member, episode in enumerate(wave)
            if episode.seed in films
        }
        for _ in range(limit):
            members = np.flatnonzero(active).tolist()
            if not members:
                break
            for member in videos.keys() & members:
                videos[member].add(fleet.render(member))
            if trace is not None:
                for member, point in zip(members, traced(fleet, trace)[members], strict=True):
                    wave[member].path.append(point)
            actions = controller.act(fleet.observation, active).clip(space.low.ravel(), space.high.ravel())
            seen = {key: fleet.observation[key].copy() for key in keep if key in fleet.observation}
            outcomes = fleet.step(actions.astype(space.dtype).reshape(-1, *space.shape), members)
            for member, (reward, done, success) in zip(members, outcomes, strict=True):
                episode = wave[member]
                if keep:
                    episode.steps.append(
                        ({key: rows[member] for key, rows in seen.items()}, actions[member], reward)
                    )
                episode.length += 1
                episode.total_reward += reward
                episode.max_reward = max(episode.max_reward, reward)
                if success is not None:
                    episode.success = episode.success or success
                active[member] = not done
            progress.update(len(members) - active.sum())
    progress.update(active.sum())
    return int(active.sum())
