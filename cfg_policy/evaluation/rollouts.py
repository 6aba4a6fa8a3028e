"""Runs a policy in an environment."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from cfg_policy.control.controller import as_policy
from cfg_policy.errors import CfgPolicyError
from cfg_policy.evaluation.environments import STEP_CAP, EnvLike
from cfg_policy.evaluation.fleet import Fleet, open_fleet
from cfg_policy.evaluation.results import Result, guidance_label
from cfg_policy.evaluation.waves import Waves
from cfg_policy.evaluation.workers import share
from cfg_policy.files import PathLike
from cfg_policy.log import log
from cfg_policy.networks.parts import has_own_parts
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import EvaluationSettings, Guidance, check_range
from cfg_policy.spec import Selector, check_names

BATCHED = 16  # from this many environments on, PyTorch plans nearly as fast as a compiled graph
WORTH_COMPILING = 300  # episodes
MOST_WORKERS = 7


def evaluate(
    policy: Policy | PathLike,
    env: EnvLike,
    episodes: int = EvaluationSettings.episodes,
    seed: int = 0,
    guidance: Guidance | None = None,
    *,
    parallel: int = EvaluationSettings.parallel,
    workers: int | None = None,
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
    check_range(0, workers=workers, seed=seed, videos=videos)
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
        return roll_out(
            policy, fleet, seeds, max_steps, workers=workers, films=films, guidance=guidance, **control
        )


def video_paths(folder: Path, seeds: Sequence[int]) -> dict[int, Path]:
    return {seed: folder / f"seed-{seed}.mp4" for seed in seeds}


def roll_out(
    policy: Policy,
    fleet: Fleet,
    seeds: Sequence[int],
    max_steps: int | None,
    *,
    workers: int | None = None,
    films: Mapping[int, Path] | None = None,
    scene: int | None = None,
    trace: Selector | None = None,
    keep: Sequence[str] = (),
    **control: Any,
) -> Result:
    """One episode per seed. The keywords are those of `Waves` and of the Controller."""
    on_cpu = str(control.get("device") or ("cuda" if torch.cuda.is_available() else "cpu")) == "cpu"
    is_batched, is_long = on_cpu and fleet.size >= BATCHED, len(seeds) >= WORTH_COMPILING
    if is_batched and not is_long:
        control.setdefault("runtime", "eager")
    # One environment may be one robot. Only what has been made many times by its name is made again.
    can_share = is_batched and fleet.recipe is not None and not has_own_parts(policy.settings)
    waves = list(in_waves(seeds, fleet.size, BATCHED if can_share and is_long else fleet.size))
    spare = torch.get_num_threads() - 1 if workers is None else workers
    workers = min(spare, len(waves) - 1, MOST_WORKERS) if can_share else 0
    limit = max_steps or fleet.step_limit or STEP_CAP
    options: dict[str, Any] = {"limit": limit, "scene": scene, "trace": trace, "keep": keep} | control

    with _threads(1 if workers else torch.get_num_threads()):
        here = Waves(policy, fleet, films=films or {}, **options)
        guidance = here.controller.control.effective_guidance
        elsewhere = partial(
            _waves_elsewhere, policy, fleet.recipe() if workers and fleet.recipe else None, options
        )
        filmed = sum(wave[0] in (films or ()) for wave in waves)
        played = {}
        with tqdm(
            total=len(seeds), desc=f"Guidance {guidance_label(guidance)}", unit="episode", leave=False
        ) as bar:
            here.on_finished = bar.update
            for place, episodes in share(waves, here, elsewhere, workers, filmed):
                played[place] = episodes
                bar.update(sum(map(len, played.values())) - bar.n)
    result = Result(
        guidance, [e for place in sorted(played) for e in played[place]], list((films or {}).values())
    )
    if (cut_short := sum(not episode.ended for episode in result.per_episode)) and not max_steps:
        log.warning(f"{cut_short} episodes were stopped after {limit} steps. Set max_steps to change that.")
    if result.successes is not None:  # an environment may speak of success only when there is one
        for episode in result.per_episode:
            episode.success = bool(episode.success)
    return result


def in_waves(seeds: Sequence[int], largest: int, smallest: int) -> Iterator[Sequence[int]]:
    """The last waves are smaller, so that processes that share them end together."""
    while seeds:
        size = max(smallest, min(largest, len(seeds) // 3))
        yield seeds[:size]
        seeds = seeds[size:]


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _waves_elsewhere(policy: Policy, remake: Any, options: dict[str, Any]) -> Iterator[Waves]:
    log.setLevel(logging.ERROR)  # the first process has said it all
    with remake() as fleet:
        yield Waves(policy, fleet, films={}, **options)
