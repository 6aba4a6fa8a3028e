"""Settings from a recipe and from what overrides it. Unknown keys and wrong types are refused."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import jsonargparse
import yaml

from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import PathLike
from cfg_policy.settings import VERSION_1_POLICY, RunSettings

BUNDLED = Path(__file__).parents[1] / "configs"
HEADING_START = "# The settings of a cfg-policy run"
HEADING = f"{HEADING_START}, format 2. This file is also a recipe.\n"


def bundled_recipes() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.yaml"))


@contextmanager
def parsing(source: str) -> Iterator[None]:
    try:
        yield
    except (jsonargparse.ArgumentError, yaml.YAMLError, UnicodeError) as error:
        raise CfgPolicyError(f"{source}: {error}") from error


def new_parser(**options: Any) -> jsonargparse.ArgumentParser:
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
    return jsonargparse.ArgumentParser(exit_on_error=False, **options)


def run_parser(**options: Any) -> jsonargparse.ArgumentParser:
    parser = new_parser(**options)
    parser.add_argument(
        "--demos",
        nargs="+",
        type=str | dict[str, Any],
        default=[],
        metavar="PATH",
        help="The demonstrations.",
    )
    parser.add_class_arguments(RunSettings, skip={"demos"})
    # Taken from a finished PolicySettings, these would be the default backbone's for every backbone.
    parser.set_defaults({"policy.width": 0, "policy.depth": 0})
    return parser


@cache
def _reader() -> jsonargparse.ArgumentParser:
    """Building one takes longer than all that it then does."""
    return run_parser()


def read_recipe(recipe: PathLike | None, init: PathLike | None = None) -> jsonargparse.Namespace:
    """The defaults, under the settings of the policy to start from, under a bundled recipe or a YAML file."""
    parser = _reader()
    defaults = parser.get_defaults() if init is None else parser.parse_object(_inherited(init))
    if recipe is None:
        return defaults
    path = BUNDLED / f"{recipe}.yaml" if recipe in bundled_recipes() else Path(recipe).expanduser()
    if not path.is_file():
        raise CfgPolicyError(f"The recipe '{recipe}' is neither a file nor one of {bundled_recipes()}.")
    with parsing(f"In the recipe {recipe}"):
        values = jsonargparse.get_loader("yaml")(text := path.read_text("utf-8-sig")) or {}
        if not isinstance(values, dict):
            raise CfgPolicyError(f"The recipe {recipe} must hold lines of 'key: value'.")
        if text.startswith(f"{HEADING_START}."):  # format 1
            values = {"validation": 0} | values | {"policy": VERSION_1_POLICY | values.get("policy", {})}
        if init is None and values.get("init") and not text.startswith(HEADING_START):
            defaults = parser.parse_object(_inherited(str(values["init"])))
        return parser.parse_object(_with_listed_demos(values), defaults)


def _inherited(init: PathLike) -> dict[str, Any]:
    from cfg_policy.policy import file

    header, _ = file.read(file.policy_path(init))
    control = replace(header.control, guidance=None)  # it suited the old weights
    return plain({"policy": header.settings, "control": control, "env_map": header.env_map})


def load_settings(recipe: PathLike | None, overrides: Mapping[str, Any]) -> RunSettings:
    """Overrides may nest, or have dotted keys."""
    with parsing("In the settings"):
        values = _with_listed_demos(plain(overrides))
        return to_settings(_reader().parse_object(values, read_recipe(recipe, values.get("init"))))


def to_settings(values: jsonargparse.Namespace) -> RunSettings:
    own = jsonargparse.Namespace({setting.name: values[setting.name] for setting in fields(RunSettings)})
    parser = _reader()
    for key, default in parser.get_defaults().items():  # jsonargparse lets null pass for any type
        if default is not None and own.get(key) is None:
            raise CfgPolicyError(f"The setting {key} is empty. Give it a value, or leave it out.")
    return RunSettings(**parser.instantiate(own))


def plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """With paths, arrays and dataclasses as JSON has them."""
    return json.loads(json.dumps(values, default=_plain))


def as_plain(settings: RunSettings) -> dict[str, Any]:
    """The settings as they stand in config.yaml."""
    return plain(asdict(settings))


def _with_listed_demos(values: dict[str, Any]) -> dict[str, Any]:
    demos = values.pop("demos", None)
    return values | {"demos": [demos] if isinstance(demos, str | dict) else demos} if demos else values


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    raise CfgPolicyError(f"A setting must be something that YAML can hold, not {value!r}.")
