"""One run, from demonstrations to an evaluated policy file."""

import logging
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
from cfg_policy.policy.file import policy_path
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import SELECTION_SEED, RunSettings
from cfg_policy.tracking.dry_run import save_frames
from cfg_policy.training.assess import choose_control, replay, report
from cfg_policy.training.devices import hardware, is_first_process
from cfg_policy.training.fit import fit, read_checkpoint
from cfg_policy.training.folder import RunFolder, recipe_for
from cfg_policy.training.recipes import load_settings
from cfg_policy.training.record import tracked
from cfg_policy.training.sources import find_demos, prepare_data, with_absolute_paths

VALIDATION = 0.1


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
    name = Path(recipe or "run").stem
    folder = RunFolder(Path(settings.out).expanduser()) if settings.out else RunFolder.new(name)
    hardware(settings)
    env = settings.env if env is None else env
    if settings.validation is None:  # a resumed run keeps its split, with or without an environment
        before = folder.settings() if resume else None
        settings = replace(settings, validation=before.validation if before else VALIDATION * (env is None))
    settings, leads = replace(with_absolute_paths(settings), out=None), is_first_process()
    with ExitStack() as stack:
        if leads:
            begin = stack.enter_context(folder.claim(settings, resume, overwrite))
        else:
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        saved = read_checkpoint(folder.checkpoint) if resume and folder.checkpoint.exists() else {}
        if (first_step := saved.get("global_step", 0)) > settings.steps:
            raise CfgPolicyError(
                f"Cannot resume to {settings.steps} steps: the run has already made {first_step}."
            )
        fleet, options = None, settings.evaluation
        if env is not None:
            size = min(options.parallel, max(options.episodes, options.selection_episodes)) if leads else 1
            fleet = stack.enter_context(open_fleet(env, settings.env_kwargs, size, filmed=options.videos > 0))
            fleet.reset([SELECTION_SEED])
        demos, recorded = find_demos(settings, episodes, folder.demos if first_step else None)
        # A checkpoint holds all that came from the first weights, so their run may be gone by now.
        needs_init = settings.init and (not first_step or policy_path(settings.init).exists())
        data = prepare_data(demos, settings, fleet, Policy.load(str(settings.init)) if needs_init else None)
        if not leads:
            return Run(folder.path, settings, fit(data, settings, folder.checkpoint, first_step > 0, None)[0])

        if first_step:
            data.load_state_dict(saved[type(data).__qualname__])
            log.info(f"Resuming from step {first_step}")
        begin(keep_progress=resume)
        if recorded:
            write_demos(folder.demos, recorded, overwrite=True)
        if data.policy.spec.has_camera:
            save_frames(data.windows, folder.frames)
        tracker, record = stack.enter_context(
            tracked(folder, settings, data.policy, "train", name, first_step, {})
        )
        policy, record.training_seconds = fit(data, settings, folder.checkpoint, first_step > 0, tracker)
        policy.save(folder.policy)  # before any evaluation can fail
        record.write(folder)
        del data.windows  # the rollouts need the memory, and Lightning's cycles would keep it
        done = Run(folder.path, settings, policy)
        try:
            if fleet is not None:
                done.sweep = choose_control(policy, fleet, settings, folder, tracker)
                policy.save(folder.policy)
                done.result = report(policy, fleet, settings, folder, tracker)
            if fleet is None or data.held_out.any():
                done.offline = replay(policy, demos, settings, folder, tracker)
        except Exception as error:  # an environment may raise anything
            raise CfgPolicyError(
                f"The policy is saved in {folder.policy}, but its evaluation failed: "
                f"{type(error).__name__}: {error}\n--resume tries the evaluation again."
            ) from error
    log.info(f"The policy is {folder.policy}")
    return done
