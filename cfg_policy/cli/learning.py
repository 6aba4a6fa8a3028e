"""The commands that make demonstrations and policies."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from cfg_policy.cli.arguments import new_parser, parse
from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import cache_folder, write_json
from cfg_policy.log import log
from cfg_policy.settings import ImproveSettings, PolicySettings, RecordSettings, View
from cfg_policy.training import recipes
from cfg_policy.training.folder import recipe_for


def inspect(arguments: list[str]) -> None:
    """Describe and check demonstrations, and draw them."""
    parser = new_parser("inspect", "PATH")
    parser.add_argument("path", help="zarr, LeRobot, robomimic HDF5 or Minari data.")
    parser.add_argument("--json", type=str, help="Write the findings to this file.")
    parser.add_argument("--out", type=str, help="The picture sheet. Default: a file in the cache.")
    parser.add_argument("--fill_missing_chunks", type=bool, default=False, help="As in train.")
    parser.add_class_arguments(View, "data", skip={"weight"})
    shown = {"image_size", "crop", "kinds", "action_kind"}
    parser.add_class_arguments(
        PolicySettings, "policy", skip={s.name for s in fields(PolicySettings)} - shown
    )
    values = parse(parser, arguments)
    view, settings = View(**values.data.as_dict()), PolicySettings(**values.policy.as_dict())

    from cfg_policy.data.inspection import inspect_demos
    from cfg_policy.data.views import open_sets
    from cfg_policy.tracking.sheets import plot_inspection

    found = inspect_demos(open_sets([(values.path, view)], settings, values.fill_missing_chunks), settings)
    log.info(found)
    if values.json:
        write_json(Path(values.json).expanduser(), found.as_dict())
    if found.errors:
        raise CfgPolicyError("\n".join(found.errors))
    sheet = Path(
        values.out or cache_folder("sheets") / f"{Path(values.path).resolve().name}.png"
    ).expanduser()
    plot_inspection(found, settings.crop, sheet)
    log.info(f"The picture sheet is {sheet}")


def train(arguments: list[str]) -> None:
    """Train a policy on demonstrations, choose its guidance, and evaluate it."""
    parser = recipes.run_parser(prog="cfg-policy train", usage="%(prog)s [RECIPE] [--key VALUE ...]")
    parser.add_argument("recipe", nargs="?", help=f"A YAML file, or one of {recipes.bundled_recipes()}.")
    parser.add_argument("--resume", action="store_true", help="Continue the run in --out.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the run in --out.")
    first = parse(parser, arguments)
    recipe = recipe_for(first.recipe, first.out, first.resume)
    with recipes.parsing(parser.prog):
        values = parser.parse_args(arguments, recipes.read_recipe(recipe, first.init))
    settings = recipes.to_settings(values)

    from cfg_policy.training.train import run

    run(settings, recipe, values.resume, values.overwrite)


def record(arguments: list[str]) -> None:
    """Record a scripted demonstrator into a zarr folder."""
    parser = new_parser("record", "--out PATH")
    parser.add_argument("--out", type=str, required=True, help="The zarr folder to write.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the demonstrations in --out.")
    parser.add_argument("--episodes", type=int, default=200, help="Episodes to record.")
    parser.add_class_arguments(RecordSettings, skip={"episodes"})
    values = parse(parser, arguments)
    settings = RecordSettings(**{setting.name: values[setting.name] for setting in fields(RecordSettings)})

    from cfg_policy.evaluation.record import record

    log.info(f"Wrote {settings.episodes} episodes to {record(values.out, settings, values.overwrite)}")


def improve(arguments: list[str]) -> None:
    """Make a run's policy better by learning from its own rollouts."""
    parser = new_parser("improve", "RUN")
    parser.add_argument("run", help="The folder of the run to improve. It is not changed.")
    parser.add_argument("--out", type=str, help="The new run's folder. Default: a new one under runs/.")
    parser.add_argument("--resume", action="store_true", help="Continue the improvement in --out.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the run in --out.")
    parser.add_argument(
        "--rollouts", nargs="+", type=str | dict[str, Any], help="Rollouts recorded elsewhere."
    )
    parser.add_argument("--guidance", nargs="+", type=float, help="Scales on quality to choose from.")
    parser.add_class_arguments(ImproveSettings, skip={"rollouts", "guidance"})
    names = [setting.name for setting in fields(ImproveSettings)]
    parse(parser, arguments)
    # Only what was typed may override a resumed improvement's own settings.
    values = parser.parse_args(arguments, defaults=False)

    from cfg_policy.training.improve import improve

    improve(
        values.run,
        **{name: values[name] for name in ("out", "resume", "overwrite", *names) if name in values},
    )
