"""The `cfg-policy` command. Each subcommand imports its work only once its arguments are known to be good."""

import argparse
import atexit
import gc
import sys
from importlib import metadata
from pathlib import Path

from cfg_policy.cli import deploying, judging, learning
from cfg_policy.errors import CfgPolicyError

COMMANDS = {
    "inspect": learning.inspect,
    "record": learning.record,
    "train": learning.train,
    "eval": judging.evaluate,
    "compare": judging.compare,
    "improve": learning.improve,
    "serve": deploying.serve,
    "export": deploying.export,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="cfg-policy",
        description="\n".join(f"{name:9}{command.__doc__}" for name, command in COMMANDS.items()),
        epilog="Each command has a --help of its own. To begin: cfg-policy train quickstart",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("--version", action="version", version=metadata.version("cfg-policy"))
    arguments = sys.argv[1:] if arguments is None else arguments
    command = parser.parse_args(arguments[:1]).command
    sys.path.append(str(Path.cwd()))  # for module:function and --plugin
    atexit.register(gc.freeze)  # collecting PyTorch's objects would add a third of a second to the exit
    try:
        COMMANDS[command](arguments[1:])
    except (CfgPolicyError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
