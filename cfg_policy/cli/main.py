"""The `cfg-policy` command. Each subcommand imports its work only once its arguments are known to be good."""

import argparse
import sys
from dataclasses import fields
from importlib import metadata
from pathlib import Path
from typing import Any, get_type_hints

from cfg_policy.errors import CfgPolicyError, require
from cfg_policy.log import log
from cfg_policy.settings import ControlSettings, EvaluationSettings, Guidance, RecordSettings, Runtime
from cfg_policy.training import recipes
from cfg_policy.training.folder import RunFolder, recipe_for


def train(arguments: list[str]) -> None:
    """Train a policy on demonstrations, choose its guidance, and evaluate it."""
    parser = recipes.run_parser(prog="cfg-policy train", usage="%(prog)s [RECIPE] [--key VALUE ...]")
    parser.add_argument("recipe", nargs="?", help=f"A YAML file, or one of {recipes.bundled_recipes()}.")
    parser.add_argument("--resume", action="store_true", help="Continue the run in --out.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the run in --out.")
    first = _parse(parser, arguments)
    recipe = recipe_for(first.recipe, first.out, first.resume)
    with recipes.parsing(parser.prog):
        values = parser.parse_args(arguments, recipes.read_recipe(recipe))
    settings = recipes.to_settings(values)

    from cfg_policy.training.train import run

    run(settings, recipe, values.resume, values.overwrite)


def evaluate(arguments: list[str]) -> None:
    """Run a policy in an environment, once per guidance value."""
    parser = recipes.new_parser(prog="cfg-policy eval", usage="%(prog)s POLICY [--key VALUE ...]")
    add = parser.add_argument
    add("policy", help="A policy file, or a run's folder.")
    add("--env", type=str, help="A Gymnasium id, or a factory as module:function. Default: the run's.")
    add("--env_kwargs", type=dict[str, Any], default={}, help="Keyword arguments of the environment.")
    add("--env_map", type=dict[str, str], default={}, help="Where its observation holds each input.")
    add("--episodes", type=int, default=EvaluationSettings.episodes, help="Episodes per guidance value.")
    add("--seed", type=int, default=0, help="The first episode's seed.")
    add("--guidance", type=Guidance, nargs="+", help="Scales, or scales by input as in '{goal: 3}'.")
    add("--parallel", type=int, default=EvaluationSettings.parallel, help="Environments at once.")
    add(
        "--max_steps", type=int, help="A cap on an episode's length. Default: the run's or the environment's."
    )
    add("--json", type=str, help="Write the results to this file.")
    add("--video_folder", type=str, help="Film the first episodes into this folder.")
    add("--videos", type=int, default=EvaluationSettings.videos, help="Episodes to film.")
    add("--runtime", type=Runtime, default="auto", help="eager skips the compiled graph.")
    add("--device", type=str, help="Default: cuda where there is one.")
    control = {name: kind for name, kind in get_type_hints(ControlSettings).items() if name != "guidance"}
    for name, kind in control.items():
        add(f"--control.{name}", type=kind | None, help="Default: as in the policy file.")
    values = _parse(parser, arguments)

    from cfg_policy.evaluation.results import guidance_label, write_results
    from cfg_policy.evaluation.rollouts import evaluate
    from cfg_policy.policy.file import policy_path
    from cfg_policy.policy.policy import Policy

    policy = Policy.load(values.policy)
    policy.env_map |= values.env_map
    home = RunFolder(policy_path(values.policy).parent)
    run = recipes.load_settings(home.config, {}) if home.holds_run else None
    if run and values.env in (None, run.env):
        values.env, values.env_kwargs = run.env, run.env_kwargs | values.env_kwargs
        values.max_steps = values.max_steps or run.evaluation.max_steps
    if values.env is None:
        raise CfgPolicyError(f"No environment is stored beside {values.policy}. Name one with --env.")
    names = ("episodes", "seed", "parallel", "env_kwargs", "max_steps", "videos", "runtime", "device")
    options = {name: values[name] for name in names} | values.control.as_dict()
    results = []
    for guidance in values.guidance or [None]:
        folder = values.video_folder
        if folder and guidance is not None:
            folder = Path(folder, "guidance " + guidance_label(guidance).replace("/", "_"))
        results.append(evaluate(policy, values.env, guidance=guidance, video_folder=folder, **options))
        log.info(results[-1])
        if values.json:
            write_results(Path(values.json).expanduser(), results)


def record(arguments: list[str]) -> None:
    """Record a scripted demonstrator into a zarr folder."""
    parser = recipes.new_parser(prog="cfg-policy record", usage="%(prog)s --out PATH [--key VALUE ...]")
    parser.add_argument("--out", type=str, required=True, help="The zarr folder to write.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the demonstrations in --out.")
    parser.add_argument("--episodes", type=int, default=200, help="Episodes to record.")
    parser.add_class_arguments(RecordSettings, skip={"episodes"})
    values = _parse(parser, arguments)
    settings = RecordSettings(**{setting.name: values[setting.name] for setting in fields(RecordSettings)})

    from cfg_policy.evaluation.record import record

    log.info(f"Wrote {settings.episodes} episodes to {record(values.out, settings, values.overwrite)}")


def _parse(parser: Any, arguments: list[str]) -> Any:
    parser.add_argument(
        "--plugin", action="append", help="A module to import, which registers your own parts."
    )
    with recipes.parsing(parser.prog):
        values = parser.parse_args(arguments)
    for module in values.plugin or ():
        require(module)
    return values


COMMANDS = {"train": train, "eval": evaluate, "record": record}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="cfg-policy",
        description="\n".join(f"{name:8}{command.__doc__}" for name, command in COMMANDS.items()),
        epilog="Each command has a --help of its own. To begin: cfg-policy train quickstart",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("--version", action="version", version=metadata.version("cfg-policy"))
    arguments = sys.argv[1:] if arguments is None else arguments
    command = parser.parse_args(arguments[:1]).command
    sys.path.append(str(Path.cwd()))  # for module:function and --plugin
    try:
        COMMANDS[command](arguments[1:])
    except (CfgPolicyError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
