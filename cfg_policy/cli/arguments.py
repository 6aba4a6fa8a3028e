"""What the commands' parsers share."""

from dataclasses import fields
from typing import Any, get_type_hints

from cfg_policy.errors import require
from cfg_policy.settings import ControlSettings, Guidance, Runtime
from cfg_policy.training import recipes


def new_parser(command: str, usage: str) -> Any:
    return recipes.new_parser(prog=f"cfg-policy {command}", usage=f"%(prog)s {usage} [--key VALUE ...]")


def add_overrides(parser: Any, group: str, settings: type, skip: tuple[str, ...] = ()) -> None:
    """A flag for each of the settings, which stays None unless it is given."""
    kinds = get_type_hints(settings)
    for setting in fields(settings):
        if setting.name not in skip:
            parser.add_argument(
                f"--{group}.{setting.name}", type=kinds[setting.name] | None, help="Default: the policy's."
            )


def add_control(parser: Any, **guidance: Any) -> None:
    """The control settings. Guidance has a short flag too, and each command describes it."""
    parser.add_argument("--guidance", "--control.guidance", type=Guidance, **guidance)
    add_overrides(parser, "control", ControlSettings, skip=("guidance",))


def add_runtime(parser: Any) -> None:
    parser.add_argument("--runtime", type=Runtime, help="eager skips the compiled graph.")
    parser.add_argument("--device", type=str, help="Default: cuda where there is one.")


def given(values: Any, *names: str) -> dict[str, Any]:
    """Those of the named values, or of all, that are not None."""
    return {name: values[name] for name in names or values.as_dict() if values[name] is not None}


def parse(parser: Any, arguments: list[str]) -> Any:
    parser.add_argument(
        "--plugin", action="append", help="A module to import, which registers your own parts."
    )
    with recipes.parsing(parser.prog):
        values = parser.parse_args(arguments)
    for module in values.plugin or ():
        require(module)
    return values
