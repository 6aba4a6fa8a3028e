"""The end of a run: choose the guidance on some seeds, then report on others."""

from functools import partial
from typing import Any

import numpy as np

from cfg_policy.control.controller import action_bounds
from cfg_policy.data.episodes import Demos
from cfg_policy.errors import CfgPolicyError
from cfg_policy.evaluation.fleet import Fleet
from cfg_policy.evaluation.offline import evaluate_offline
from cfg_policy.evaluation.offline_report import OfflineReport
from cfg_policy.evaluation.results import Result, best, write_results
from cfg_policy.evaluation.rollouts import roll_out, video_paths
from cfg_policy.evaluation.waves import traced
from cfg_policy.log import log
from cfg_policy.policy.observations import as_array, locate
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import SELECTION_SEED, RunSettings
from cfg_policy.spec import Selector, check_names
from cfg_policy.tracking.plots import plot_paths, plot_sweep
from cfg_policy.tracking.sheets import plot_offline
from cfg_policy.tracking.tracker import Tracker
from cfg_policy.training.folder import RunFolder
from cfg_policy.training.selection import check_candidates, control_candidates, guidance_candidates, select

PATHS_DRAWN = 24


def rehearse(policy: Policy, settings: RunSettings, fleet: Fleet | None) -> None:
    """Find, before training, each mistake in the settings that would otherwise show only after it."""
    check_candidates(policy, [], {})
    if fleet is None:
        return
    check_candidates(policy, guidance_candidates(settings), control_candidates(settings, policy))
    _check_action_units(policy, fleet)
    check_names("env_map", policy.env_map, policy.spec.names)
    try:
        for source in policy.env_map.values():
            if Selector.parse(source).key not in fleet.observation:
                raise CfgPolicyError(
                    f"env_map has '{source}', but the observation has {list(fleet.observation)}."
                )
        sensed = policy.spec.sensed(policy.control.absent)
        for name, place in locate(sensed, fleet.observation, policy.env_map).items():
            policy.readers[name](as_array(fleet.observation[place.key], name), place)
    except CfgPolicyError as error:
        raise CfgPolicyError(f"The environment does not fit the policy. {error}") from error
    if settings.evaluation.trace:
        traced(fleet, Selector.parse(settings.evaluation.trace))
    if settings.evaluation.videos or settings.evaluation.extent:
        fleet.probe_renderer()


def _check_action_units(policy: Policy, fleet: Fleet) -> None:
    low, high = action_bounds(policy, fleet.action_space)
    least, most = (limit.numpy() for limit in policy.actions.limits())
    ranges = (
        f"The demonstrated actions run from {least} to {most}, and the environment's from {low} to {high}."
    )
    if (least > high).any() or (most < low).any():
        raise CfgPolicyError(f"{ranges} Are they in the same units?")
    if ((most.clip(low, high) - least.clip(low, high) < 0.5 * (most - least)) & np.isfinite(most)).any():
        log.warning(f"{ranges} Most of that range will be cut off.")


def trial(policy: Policy, fleet: Fleet, seeds: range, settings: RunSettings, **options: Any) -> Result:
    options |= {"workers": settings.evaluation.workers, "device": _device(settings)}
    return roll_out(policy, fleet, seeds, settings.evaluation.max_steps, **options)


def _device(settings: RunSettings) -> str | None:
    return None if settings.trainer.accelerator == "auto" else settings.trainer.accelerator


def replay(
    policy: Policy, demos: Demos, settings: RunSettings, folder: RunFolder, tracker: Tracker
) -> OfflineReport:
    report = evaluate_offline(policy, demos, device=_device(settings))
    log.info(report)
    write_results(folder.offline, [report])
    plot_offline(report, folder.offline_picture)
    tracker.log_offline(settings.steps, report)
    tracker.log_picture("offline/picture", folder.offline_picture)
    return report


def choose_control(
    policy: Policy, fleet: Fleet, settings: RunSettings, folder: RunFolder, tracker: Tracker
) -> list[Result]:
    """Try each candidate on the selection seeds, and store the best in the policy."""
    seeds = range(SELECTION_SEED, SELECTION_SEED + settings.evaluation.selection_episodes)
    run = partial(trial, policy, fleet, seeds, settings)
    sweep, others, _ = select(
        policy, run, guidance_candidates(settings), control_candidates(settings, policy)
    )
    if sweep:
        write_results(folder.sweep, sweep)
        plot_sweep(sweep, best(sweep), folder.sweep_picture)
        tracker.log_sweep(sweep)
        tracker.log_picture("sweep/picture", folder.sweep_picture)
    if others:
        write_results(folder.trials, others)
        tracker.log_sweep(others, "sweep/control")
    return sweep


def report(
    policy: Policy, fleet: Fleet, settings: RunSettings, folder: RunFolder, tracker: Tracker
) -> Result:
    options = settings.evaluation
    seeds = range(options.episodes)
    films = video_paths(folder.videos, seeds[: options.videos]) if fleet.renders else {}
    result = trial(policy, fleet, seeds, settings, films=films)
    log.info(f"Unseen seeds, {result.with_tasks()}")
    write_results(folder.results, [result])
    tracker.log_result(settings.steps, result)
    tracker.log_episodes([result])

    if options.trace and fleet.seeds_members:
        trace, scene = Selector.parse(options.trace), SELECTION_SEED
        fleet.reset([scene])
        backdrop = fleet.render(0) if options.extent and fleet.renders else None
        draw = partial(trial, policy, fleet, range(PATHS_DRAWN), settings, scene=scene, trace=trace)
        bundles = [draw(guidance=value) for value in guidance_candidates(settings) or [result.guidance]]
        plot_paths(bundles, backdrop, options.extent, folder.paths_picture)
        tracker.log_picture("sweep/trajectories", folder.paths_picture)
    return result
