"""Mistakes that a user can mend, and the words for them."""

import re
from importlib import import_module, metadata
from types import ModuleType


class CfgPolicyError(ValueError):
    """Names a cause and its remedy. The command line prints it without a traceback."""


def require(module: str) -> ModuleType:
    """Import a module that may be absent; if one of our extras has it, say how to install that."""
    if not all(part.isidentifier() for part in module.split(".")):
        raise CfgPolicyError(
            f"'{module}' is not a module's name. For the file robots/arm.py, write robots.arm."
        )
    try:
        return import_module(module)
    except ImportError as error:
        raise CfgPolicyError(f"Cannot import {module}: {error}.{_install_hint(error.name)}") from error


def _install_hint(module: str | None) -> str:
    extras: dict[str, list[str]] = {}
    for line in metadata.requires("cfg-policy") or []:
        if match := re.fullmatch(r"(.+?) ?; extra == .(.+).", line):
            extras.setdefault(match[2], []).append(match[1])
    for extra, packages in extras.items():
        if module in (re.split("[<>=]", package)[0].replace("-", "_") for package in packages):
            quoted = " ".join(f'"{package}"' for package in packages)
            return f"\nIt belongs to the '{extra}' extra. Install it with: pip install {quoted}"
    return ""
