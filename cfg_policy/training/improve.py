"""Learns from a policy's own rollouts, and guides it towards the steps that went well."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cfg_policy.data.episodes import Episode, as_demos
from cfg_policy.data.views import apply_view
from cfg_policy.errors import CfgPolicyError
from cfg_policy.evaluation.environments import EnvLike
from cfg_policy.evaluation.fleet import open_fleet
from cfg_policy.evaluation.results import write_results
from cfg_policy.files import PathLike, write_json
from cfg_policy.log import log
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import (
    ADVANTAGE,
    QUALITY,
    SELECTION_SEED,
    ImproveSettings,
    RunSettings,
    View,
    validated,
    views_of,
)
from cfg_policy.tracking.runs import read_folder
from cfg_policy.training.assess import report, trial
from cfg_policy.training.fit import read_checkpoint
from cfg_policy.training.folder import RunFolder
from cfg_policy.training.recipes import plain
from cfg_policy.training.record import Record, tracked
from cfg_policy.training.rounds import History, Rounds
from cfg_policy.training.sources import named_sets, open_named, with_absolute_paths
from cfg_policy.training.train import Run

BUDGET = ("rounds", "minutes")  # what may change on a resume


def improve(
    run: PathLike,
    out: PathLike | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    env: EnvLike | None = None,
    demos: Iterable[Episode] | None = None,
    **settings: Any,
) -> Run:
    """Do what `cfg-policy improve` does. `env` and `demos` are for a run that got them as Python objects."""
    source = RunFolder(Path(run).expanduser().resolve())
    if (base := source.settings()) is None:
        raise CfgPolicyError(f"{run} is not a run's folder.")
    if resume and out is None:
        raise CfgPolicyError("To resume, name the new run's folder with --out.")
    folder = (
        RunFolder(Path(out).expanduser().resolve()) if out else RunFolder.new(f"{source.path.name}-improved")
    )
    if folder.path == source.path:
        raise CfgPolicyError("improve writes a new run. Give --out another folder than the one to improve.")
    history = _history(folder, source, settings, resume)
    options, start = history.settings, Policy.load(source.path)
    env = base.env if env is None else env
    if (env is None or not options.episodes) and not options.rollouts:
        raise CfgPolicyError(
            "There is nothing to learn from: the run has no environment. Pass --rollouts PATH."
        )
    if start.control.absent:
        raise CfgPolicyError(f"Rollouts would lack {start.control.absent}. Train without those inputs first.")
    derived = _derived_settings(base, source, start, options, has_demos=demos is not None)
    own = None if demos is None else apply_view(as_demos(demos), base.data, base.policy)
    open_named(derived)  # so that a wrong path shows before any work

    with ExitStack() as stack:
        claim = stack.enter_context(folder.claim(derived, resume, overwrite, by_rounds=True))
        fleet = None
        if env is not None:
            kwargs = base.env_kwargs if isinstance(env, str) else {}
            fleet = stack.enter_context(
                open_fleet(env, kwargs, base.evaluation.parallel, base.evaluation.videos > 0)
            )
            fleet.reset([SELECTION_SEED])
            fleet.probe_renderer()
        claim(keep_progress=resume)
        write_json(folder.history, asdict(history))
        if history.rounds:
            log.info(f"Resuming from round {len(history.rounds) + 1}")
        parent = Record.of(source)
        more = {"improve": asdict(options), "source": history.source_settings, "trained_by": parent.wandb_id}
        named = replace(derived, wandb=replace(parent.beside(derived.wandb), group=derived.wandb.group))
        unfinished = folder.round(len(history.rounds) + 1).checkpoint
        checkpointed = len(history.rounds) * options.steps
        checkpointed += read_checkpoint(unfinished)["global_step"] if unfinished.exists() else 0
        tracker, record = stack.enter_context(
            tracked(folder, named, start, "improve", "improve", checkpointed, more)
        )
        tracker.use_policy(parent.wandb_id)
        rounds = Rounds(folder, derived, history, start, own, fleet, tracker)
        while rounds.has_budget():
            rounds.play()
        done = Run(folder.path, rounds.settings(), rounds.best())
        done.policy.save(folder.policy)
        folder.write_config(done.settings)
        record.training_seconds = sum(row["seconds"] for row in history.rounds)
        record.data_fingerprint = done.policy.demonstrated.fingerprint
        if fleet is not None:
            tracker.offset = (len(history.rounds) - 1) * options.steps
            done.result = report(done.policy, fleet, done.settings, folder, tracker)
            if QUALITY in done.policy.spec.names and isinstance(scales := done.result.guidance, dict):
                plainly = trial(
                    done.policy, fleet, range(done.result.episodes), derived, guidance=scales | {QUALITY: 1}
                )
                log.info(f"Unseen seeds, {plainly}")
                write_results(folder.results, [done.result, plainly])
    steps = sum(row["env_steps"] for row in history.rounds)
    log.info(
        f"Rounds: {len(history.rounds)}, with {steps:,} environment steps. The policy is {folder.policy}"
    )
    return done


def _history(folder: RunFolder, source: RunFolder, given: dict[str, Any], resume: bool) -> History:
    given = {name: value for name, value in plain(given).items() if value is not None}
    if unknown := given.keys() - asdict(ImproveSettings()).keys():
        raise CfgPolicyError(
            f"{sorted(unknown)} is not among the settings: {list(asdict(ImproveSettings()))}."
        )
    rollouts = given.get("rollouts", [])
    if rollouts := [rollouts] if isinstance(rollouts, str | dict) else rollouts:
        given["rollouts"] = with_absolute_paths(RunSettings(demos=rollouts)).demos
    if not resume or (stored := folder.read(folder.history)) is None:
        earlier = source.read(source.history)
        used = earlier["earlier_rounds"] + len(earlier["rounds"]) if earlier else 0
        alike = read_folder("", source.path).settings
        return History(str(source.path), alike, validated(ImproveSettings, given, "The settings"), used)
    history = validated(History, stored, str(folder.history))
    before = asdict(history.settings) | {"the run": history.source}
    history.settings = validated(ImproveSettings, asdict(history.settings) | given, "The settings")
    for name, now in (asdict(history.settings) | {"the run": str(source.path)}).items():
        if name not in BUDGET and now != before[name]:
            raise CfgPolicyError(f"Cannot resume: {name} was {before[name]}, and is now {now}.")
    return history


def _derived_settings(
    base: RunSettings, source: RunFolder, start: Policy, options: ImproveSettings, has_demos: bool
) -> RunSettings:
    """Those of one round's training. The run's view moves into each of its sets, as rollouts need none."""
    entries: list[Any] = [] if has_demos else [str(source.demos)] if base.records else named_sets(base)
    if not entries and not has_demos:
        raise CfgPolicyError("The run's demonstrations were Python objects. Call improve with demos= again.")
    sets = [{"path": path} | asdict(view) for path, view in views_of(entries, base.data)]
    return replace(
        base,
        demos=[*sets, *options.rollouts],
        download=None,
        data=View(),
        validation=0,
        init=str(source.path),
        steps=options.steps,
        seed=base.seed if options.seed is None else options.seed,
        record=replace(base.record, episodes=None),
        policy=replace(start.settings, quality=ADVANTAGE, good_share=options.good_share),
        optimizer=replace(base.optimizer, learning_rate=options.learning_rate),
        trainer=replace(base.trainer, devices=1),
        wandb=replace(base.wandb, name=None),
    )
