"""The commands that judge policies."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cfg_policy.cli.arguments import add_control, add_overrides, add_runtime, given, new_parser, parse
from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import cache_folder, write_json
from cfg_policy.log import log
from cfg_policy.settings import (
    EvaluationSettings,
    RunSettings,
    View,
    WandbSettings,
    views_of,
)
from cfg_policy.training.folder import RunFolder

if TYPE_CHECKING:
    from cfg_policy.policy.policy import Policy


def evaluate(arguments: list[str]) -> None:
    """Run a policy in an environment, or replay recorded episodes through it."""
    parser = new_parser("eval", "POLICY")
    add = parser.add_argument
    add("policy", help="A policy file, or a run's folder.")
    add("--env", type=str, help="A Gymnasium id, or a factory as module:function. Default: the run's.")
    add("--demos", type=str, nargs="+", help="Replay these demonstrations in place of rollouts.")
    add("--episodes", type=int, help="Episodes per guidance value. Default: 100 rollouts, or 32 replays.")
    add("--seed", type=int, default=0, help="The first episode's seed.")
    add("--json", type=str, help="Write the results to this file.")
    add("--env_kwargs", type=dict[str, Any], default={}, help="Keyword arguments of the environment.")
    add("--env_map", type=dict[str, str], default={}, help="Where its observation holds each input.")
    add("--parallel", type=int, default=EvaluationSettings.parallel, help="Environments at once.")
    add(
        "--max_steps", type=int, help="A cap on an episode's length. Default: the run's or the environment's."
    )
    add("--workers", type=int, help="More processes that each run as many. Default: one per spare core.")
    add("--delay", type=int, default=0, help="Simulate a planner that takes this many ticks.")
    add("--video_folder", type=str, help="Film the first episodes into this folder.")
    add("--videos", type=int, default=EvaluationSettings.videos, help="Episodes to film.")
    add("--out", type=str, help="The picture of a replay. Default: a file in the cache.")
    add("--fill_missing_chunks", type=bool, help="As in train. Default: the run's.")
    parser.add_class_arguments(WandbSettings, "wandb")
    add_runtime(parser)
    add_control(parser, nargs="+", help="Scales, or scales by input as in '{goal: 3}'.")
    add_overrides(parser, "data", View, skip=("weight",))
    values = parse(parser, arguments)
    if values.env and values.demos:
        raise CfgPolicyError("Give either --env or --demos, not both.")

    from cfg_policy.evaluation.results import write_results
    from cfg_policy.policy.file import policy_path
    from cfg_policy.policy.policy import Policy

    policy = Policy.load(values.policy)
    home = RunFolder(policy_path(values.policy).parent)
    run = home.settings()
    results = []
    for result in (_replays if values.demos else _rollouts)(policy, run, values):
        log.info(result if values.demos else result.with_tasks())
        results.append(result)
        if values.json:
            write_results(Path(values.json).expanduser(), results)
    if run:
        _track(results, home, run, values)


def compare(arguments: list[str]) -> None:
    """Set runs side by side, and say which differences are real."""
    parser = new_parser("compare", "RUN ...")
    add = parser.add_argument
    add(
        "runs",
        nargs="+",
        help="Folders, files of eval --json, or entity/project/id. The first is the baseline.",
    )
    add("--out", type=str, help="Draw learning curves and success against guidance into this file.")
    add("--json", type=str, help="Write the table to this file.")
    add("--latency", type=bool, default=True, help="Time each group's policy here.")
    add("--log", action="store_true", help="Log the comparison to W&B.")
    parser.add_class_arguments(WandbSettings, "wandb")
    values = parse(parser, arguments)

    from cfg_policy.tracking.compare import compare

    wandb = WandbSettings(**values.wandb.as_dict() | {"name": values.wandb.name or "comparison"})
    comparison = compare(values.runs, values.out, values.latency, wandb if values.log else None)
    log.info(comparison)
    if values.json:
        write_json(Path(values.json).expanduser(), {"groups": comparison.rows(), "notes": comparison.notes})


def _track(results: list[Any], home: RunFolder, run: RunSettings, values: Any) -> None:
    from cfg_policy.training.record import tracked_evaluation

    settings = replace(run.wandb, name=None)
    settings = replace(settings, **{name: value for name, value in values.wandb.items() if value})
    names = ("env", "env_kwargs", "demos", "episodes", "seed", "max_steps", "delay")
    config = given(values, *names) | {"control": given(values.control)}
    with tracked_evaluation(home, settings, config) as tracker:
        for result in results:
            (tracker.log_offline if values.demos else tracker.log_result)(run.steps, result)
        if not values.demos:
            tracker.log_sweep(results)
            tracker.log_episodes(results)


def _rollouts(policy: "Policy", run: RunSettings | None, values: Any) -> Iterator[Any]:
    from cfg_policy.evaluation.rollouts import evaluate

    policy.env_map |= values.env_map
    if run and values.env in (None, run.env):
        values.env, values.env_kwargs = run.env, run.env_kwargs | values.env_kwargs
        values.max_steps = values.max_steps or run.evaluation.max_steps
    if values.env is None:
        raise CfgPolicyError(
            f"No environment is stored beside {values.policy}. Name one with --env, or give --demos."
        )
    options = given(values, "episodes", "seed", "env_kwargs", "max_steps", "videos", "delay")
    options |= given(values, "parallel", "workers", "runtime", "device") | given(values.control)
    for guidance in values.guidance or [None]:
        folder = values.video_folder
        if folder and guidance is not None:
            folder = Path(folder, "guidance " + _file_name(guidance))
        yield evaluate(policy, values.env, guidance=guidance, video_folder=folder, **options)


def _replays(policy: "Policy", run: RunSettings | None, values: Any) -> Iterator[Any]:
    from cfg_policy.data.views import open_sets
    from cfg_policy.evaluation.offline import evaluate_offline
    from cfg_policy.tracking.sheets import plot_offline

    # A set that the run trained on is read as it was then, but with all its episodes unless some are chosen.
    known = dict(views_of(run.demos, run.data)) if run else {}
    sets = []
    for path in values.demos:
        view = known.get(str(Path(path).expanduser().resolve()), policy.demonstrated.view)
        sets.append((path, replace(replace(view, episodes=None), **given(values.data))))
    fill = values.fill_missing_chunks
    demos = open_sets(sets, policy.settings, bool(run and run.fill_missing_chunks) if fill is None else fill)
    options = given(values, "episodes", "seed", "runtime", "device") | given(values.control)
    picture = Path(values.out or cache_folder("sheets") / "replay.png").expanduser()
    for guidance in (scales := values.guidance or [None]):
        yield (report := evaluate_offline(policy, demos, guidance=guidance, **options))
        path = picture.with_stem(f"{picture.stem} {_file_name(guidance)}") if len(scales) > 1 else picture
        plot_offline(report, path)
        log.info(f"The picture is {path}")


def _file_name(guidance: Any) -> str:
    from cfg_policy.evaluation.results import guidance_label

    return guidance_label(guidance).replace("/", "_")
