"""From a run's settings to data, and to a new policy that is known to fit it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from cfg_policy.control.controller import action_bounds
from cfg_policy.data.checks import examine
from cfg_policy.data.download import download_demos
from cfg_policy.data.episodes import TASK, Demos, Episode, as_demos, column_of, listed
from cfg_policy.data.opening import open_demos
from cfg_policy.data.sensors import choose_sensors
from cfg_policy.data.views import apply_view, open_sets
from cfg_policy.errors import CfgPolicyError
from cfg_policy.evaluation.fleet import Fleet
from cfg_policy.evaluation.record import record_in_memory
from cfg_policy.log import log
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import PolicySettings, RunSettings, views_of
from cfg_policy.training.assess import rehearse
from cfg_policy.training.datamodule import DemoDataModule
from cfg_policy.training.devices import hardware


def with_absolute_paths(settings: RunSettings) -> RunSettings:
    """So that config.yaml serves as a recipe anywhere."""
    paths = [str(Path(path).expanduser().resolve()) for path, _ in views_of(settings.demos, settings.data)]
    entries = zip(settings.demos, paths, strict=True)
    init = settings.init and str(Path(settings.init).expanduser().resolve())
    return replace(
        settings,
        init=init,
        demos=[e | {"path": path} if isinstance(e, dict) else path for e, path in entries],
    )


def named_sets(settings: RunSettings) -> list[str | dict[str, Any]]:
    """The demonstrations that the settings name, by path or URL."""
    return settings.demos or ([str(download_demos(settings.download))] if settings.download else [])


def open_named(settings: RunSettings) -> Demos | None:
    sets = views_of(named_sets(settings), settings.data)
    return open_sets(sets, settings.policy, settings.fill_missing_chunks) if sets else None


def find_demos(
    settings: RunSettings, episodes: Iterable[Episode] | None, recorded: Path | None
) -> tuple[Demos, Demos | None]:
    """The run's view of its demonstrations, and any that were newly recorded for it."""
    if episodes is None and (named := open_named(settings)):
        return named, None
    if episodes is None and not settings.records:
        raise CfgPolicyError(
            "There are no demonstrations. Pass --demos PATH, or try the recipe 'quickstart'."
        )
    new = record_in_memory(settings.record) if episodes is None and recorded is None else None
    whole = as_demos(episodes) if episodes is not None else new or open_demos(str(recorded))
    return apply_view(whole, settings.data, settings.policy), new


def prepare_data(
    demos: Demos, settings: RunSettings, fleet: Fleet | None, init: Policy | None
) -> DemoDataModule:
    for note in demos.notes:
        log.warning(f"Warning: {note}")
    shape = settings.policy if settings.policy.inputs is not None else _with_sensors(demos, settings, fleet)
    held_out, device = settings.validation or 0, hardware(settings)["accelerator"]
    data = DemoDataModule(demos, shape, settings.batch_size, settings.seed, held_out, init, device)
    policy = data.policy
    policy.control, policy.env_map = settings.control, settings.env_map
    policy.demonstrated.view = replace(settings.data, episodes=None, exclude=None)
    rehearse(policy, settings, fleet)
    if fleet is not None:
        low, high = action_bounds(policy, fleet.action_space)
        policy.action_bounds = low.tolist(), high.tolist()

    inputs = ", ".join(f"{item.name} ({item.kind})" for item in policy.spec.inputs)
    log.info(f"{len(demos)} episodes, {len(data.windows)} steps. Inputs: {inputs}")
    if held := [episode.name for episode, out in zip(demos, data.held_out, strict=True) if out]:
        log.info(f"Held out: {listed(held)}")
    elif settings.validation:
        log.warning(
            "Warning: no episode is held out. That needs three distinct ones, and labels that repeat."
        )
    sensors = [item for item in policy.spec.sensed() if not item.is_goal]
    frames = {item.selector.key: data.windows.values[item.name] for item in sensors if item.is_camera}
    for warning in examine(demos, dict.fromkeys(item.selector.key for item in sensors), frames).warnings:
        log.warning(f"Warning: {warning}")
    return data


def _with_sensors(demos: Demos, settings: RunSettings, fleet: Fleet | None) -> PolicySettings:
    choice = choose_sensors(demos, _observable(demos, fleet, settings.env_map) or None if fleet else None)
    choice.left_out.pop(settings.policy.quality or "", None)  # no input, but used
    if choice.left_out:
        reasons = ", ".join(f"{key} ({reason})" for key, reason in choice.left_out.items())
        log.info(f"Not used: {reasons}. To choose otherwise, set policy.inputs.")
    if choice.has_task and TASK not in settings.policy.kinds:
        log.info(f"The task is a label. To read new wordings too, set policy.kinds to {{{TASK}: text}}.")
    for warning in choice.warnings:
        log.warning(f"Warning: {warning}")
    return choice.applied_to(settings.policy)


def _observable(demos: Demos, fleet: Fleet, env_map: dict[str, str]) -> set[str]:
    """The recorded keys that the environment has too: by name or, for a bare array, by shape."""
    named = {*demos.observation_keys, *demos.label_keys} & {*fleet.observation, *env_map}
    if named or "" not in fleet.observation:
        return named
    shape = fleet.observation[""].shape[1:]
    return {key for key in demos[0].observations if column_of(demos[0], key).shape[1:] == shape}
