"""One run, from demonstrations to an evaluated policy file."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cfg_policy.control.controller import action_bounds
from cfg_policy.data.describe import sensor_keys
from cfg_policy.data.download import download_demos
from cfg_policy.data.episodes import Demos, Episode, join, read_key
from cfg_policy.data.zarr_reader import open_demos
from cfg_policy.data.zarr_writer import write_demos
from cfg_policy.errors import CfgPolicyError
from cfg_policy.evaluation.environments import EnvLike
from cfg_policy.evaluation.fleet import Fleet, open_fleet
from cfg_policy.evaluation.record import record_in_memory
from cfg_policy.evaluation.results import Result
from cfg_policy.files import PathLike
from cfg_policy.log import log
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import SELECTION_SEED, RunSettings
from cfg_policy.tracking.tracker import Tracker
from cfg_policy.training.assess import choose_guidance, rehearse, report
from cfg_policy.training.datamodule import DemoDataModule, as_demos
from cfg_policy.training.fit import fit, hardware, read_checkpoint
from cfg_policy.training.folder import RunFolder, recipe_for
from cfg_policy.training.module import PolicyModule
from cfg_policy.training.recipes import as_plain, load_settings


@dataclass
class Run:
    folder: Path
    settings: RunSettings = field(repr=False)
    policy: Policy = field(repr=False)
    result: Result | None = None  # on unseen seeds
    sweep: list[Result] = field(default_factory=list)  # on the selection seeds


def train(
    recipe: PathLike | None = None, *, resume: bool = False, overwrite: bool = False, **settings: Any
) -> Run:
    """Do what `cfg-policy train` does. Keywords are its settings, nested as in `policy={"history": 1}`.

    `demos` may also be episodes, and `env` a factory or a ready environment.
    """
    demos, env = settings.get("demos"), settings.get("env")
    episodes = None
    if demos is not None and not isinstance(demos, str | os.PathLike):
        demos = demos if isinstance(demos, Demos) else list(demos)
        if not demos or isinstance(demos[0], Episode):
            episodes = demos
            settings |= {"demos": None, "download": None, "record.episodes": None}
    if not isinstance(env, str | None):
        settings["env"] = None
        settings.setdefault("env_kwargs", {})  # the recipe's are for the recipe's environment
    recipe = recipe_for(recipe, settings.get("out"), resume)
    return run(load_settings(recipe, settings), recipe, resume, overwrite, episodes, env)


def run(
    settings: RunSettings,
    recipe: PathLike | None,
    resume: bool,
    overwrite: bool,
    episodes: Iterable[Episode] | None = None,
    env: EnvLike | None = None,
) -> Run:
    if resume and settings.out is None:
        raise CfgPolicyError("To resume, name the run's folder with --out.")
    folder = (
        RunFolder(Path(settings.out).expanduser())
        if settings.out
        else RunFolder.new(Path(recipe or "run").stem)
    )
    folder.check(settings, resume, overwrite)
    hardware(settings.trainer)
    paths = [str(Path(path).expanduser().resolve()) for path in settings.demos]
    settings = replace(settings, demos=paths, out=None)  # so that config.yaml serves as a recipe anywhere
    saved = read_checkpoint(folder.checkpoint) if resume and folder.checkpoint.exists() else {}
    first_step = saved.get("global_step", 0)
    if first_step > settings.steps:
        raise CfgPolicyError(
            f"Cannot resume to {settings.steps} steps: the run has already made {first_step}."
        )

    with ExitStack() as stack:
        fleet, options = None, settings.evaluation
        if (env := settings.env if env is None else env) is not None:
            size = min(options.parallel, max(options.episodes, options.selection_episodes))
            fleet = stack.enter_context(open_fleet(env, settings.env_kwargs, size, filmed=options.videos > 0))
            fleet.reset([SELECTION_SEED])
        demos = _find_demos(settings, folder, first_step > 0) if episodes is None else as_demos(episodes)
        data = _prepare(demos, settings, fleet)

        if first_step:
            data.load_state_dict(saved[type(data).__qualname__])
            log.info(f"Resuming from step {first_step}")
        folder.clear(keep_progress=first_step > 0)
        folder.write_config(settings)
        if settings.records and not first_step:
            write_demos(folder.demos, demos, overwrite=True)
        tracker = Tracker(folder.metrics, settings.wandb, as_plain(settings), first_step)
        stack.enter_context(tracker)
        module = PolicyModule(data.policy, settings.optimizer)
        fit(module, data, settings, folder.checkpoint, tracker)
        done = Run(folder.path, settings, module.averaged_policy())
        done.policy.save(folder.policy)  # before any rollout can fail
        del data.windows  # the rollouts need the memory, and Lightning's cycles would keep it
        if fleet is not None:
            done.sweep = choose_guidance(done.policy, fleet, settings, folder, tracker)
            done.policy.save(folder.policy)
            done.result = report(done.policy, fleet, settings, folder, tracker)
    log.info(f"The policy is {folder.policy}")
    return done


def _find_demos(settings: RunSettings, folder: RunFolder, resuming: bool) -> Demos:
    if settings.demos:
        return join([open_demos(path, settings.fill_missing_chunks) for path in settings.demos])
    if settings.download:
        return open_demos(download_demos(settings.download), settings.fill_missing_chunks)
    if not settings.records:
        raise CfgPolicyError(
            "There are no demonstrations. Pass --demos PATH, or try the recipe 'quickstart'."
        )
    return open_demos(folder.demos) if resuming else record_in_memory(settings.record)


def _prepare(demos: Demos, settings: RunSettings, fleet: Fleet | None) -> DemoDataModule:
    """The data, and a new policy that is known to fit both it and the environment."""
    shape = settings.policy
    if shape.inputs is None and fleet is not None:
        shape = replace(shape, inputs=_observable(demos, fleet, settings.env_map) or None)
    data = DemoDataModule(demos, shape, settings.batch_size, settings.seed)
    policy = data.policy
    policy.control, policy.env_map = settings.control, settings.env_map
    rehearse(policy, settings, fleet)
    if fleet is not None:
        low, high = action_bounds(policy, fleet.action_space)
        policy.action_bounds = low.tolist(), high.tolist()
    inputs = ", ".join(f"{item.name} ({item.kind})" for item in policy.spec.inputs)
    log.info(f"{len(demos)} episodes, {len(data.windows)} steps. Inputs: {inputs}")
    used = {item.selector.key for item in policy.spec.inputs}
    unused = [key for key in [*demos[0].observations, *demos[0].labels] if key not in used]
    if unused and settings.policy.inputs is None:
        log.info(f"Not used: {', '.join(unused)}. To choose otherwise, set policy.inputs.")
    return data


def _observable(demos: Demos, fleet: Fleet, env_map: dict[str, str]) -> list[str]:
    """The recorded sensors that the environment has too: by name or, for a bare array, by shape."""
    keys = sensor_keys(demos)
    named = [
        key for key in dict.fromkeys([*keys, *demos[0].labels]) if key in fleet.observation or key in env_map
    ]
    if named or "" not in fleet.observation:
        return named
    return [key for key in keys if read_key(demos[0], key, 0).shape[1:] == fleet.observation[""].shape[1:]]
