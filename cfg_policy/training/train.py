"""One run, from demonstrations to an evaluated policy file."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cfg_policy.data.episodes import Demos, Episode
from cfg_policy.data.zarr_writer import write_demos
from cfg_policy.errors import CfgPolicyError
from cfg_policy.evaluation.environments import EnvLike
from cfg_policy.evaluation.fleet import open_fleet
from cfg_policy.evaluation.offline_report import OfflineReport
from cfg_policy.evaluation.results import Result
from cfg_policy.files import PathLike
from cfg_policy.log import log
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import SELECTION_SEED, RunSettings
from cfg_policy.tracking.dry_run import save_frames
from cfg_policy.tracking.tracker import Tracker
from cfg_policy.training.assess import choose_guidance, replay, report
from cfg_policy.training.fit import fit, hardware, read_checkpoint
from cfg_policy.training.folder import RunFolder, recipe_for
from cfg_policy.training.module import PolicyModule
from cfg_policy.training.recipes import as_plain, load_settings
from cfg_policy.training.sources import find_demos, prepare_data, with_absolute_paths


@dataclass
class Run:
    folder: Path
    settings: RunSettings = field(repr=False)
    policy: Policy = field(repr=False)
    result: Result | None = None  # on unseen seeds
    sweep: list[Result] = field(default_factory=list)  # on the selection seeds
    offline: OfflineReport | None = None  # on recorded episodes


def train(
    recipe: PathLike | None = None, *, resume: bool = False, overwrite: bool = False, **settings: Any
) -> Run:
    """Do what `cfg-policy train` does. Keywords are its settings, nested as in `policy={"history": 1}`.

    `demos` may also be episodes, and `env` a factory or a ready environment.
    """
    demos, env = settings.get("demos"), settings.get("env")
    episodes = None
    if demos is not None and not isinstance(demos, str | os.PathLike | dict):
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
    settings = replace(with_absolute_paths(settings), out=None)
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
        demos, recorded = find_demos(settings, episodes, folder.demos if first_step else None)
        data = prepare_data(demos, settings, fleet)

        if first_step:
            data.load_state_dict(saved[type(data).__qualname__])
            log.info(f"Resuming from step {first_step}")
        folder.clear(keep_progress=first_step > 0)
        folder.write_config(settings)
        if recorded:
            write_demos(folder.demos, recorded, overwrite=True)
        if data.policy.spec.has_camera:
            save_frames(data.windows, folder.frames)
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
        if fleet is None or data.held_out.any():
            done.offline = replay(done.policy, demos, settings, folder, tracker)
    log.info(f"The policy is {folder.policy}")
    return done
