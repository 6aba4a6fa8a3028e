"""The commands that take a policy to a robot."""

import os
from contextlib import suppress

from cfg_policy.cli.arguments import add_control, add_runtime, given, new_parser, parse
from cfg_policy.log import log
from cfg_policy.settings import ServerSettings

GUIDANCE_HELP = "A scale, or scales by input as in '{goal: 3}'. Default: the policy's."


def serve(arguments: list[str]) -> None:
    """Answer requests for plans, over openpi's websocket protocol."""
    parser = new_parser("serve", "POLICY")
    parser.add_argument("policy", help="A policy file, or a run's folder.")
    parser.add_class_arguments(ServerSettings)
    add_runtime(parser)
    add_control(parser, help=GUIDANCE_HELP)
    values = parse(parser, arguments)

    import asyncio

    from cfg_policy.control.protocol import API_KEY_VARIABLE
    from cfg_policy.control.server import PolicyServer
    from cfg_policy.policy.policy import Policy

    values.api_key = values.api_key or os.environ.get(API_KEY_VARIABLE)
    settings = ServerSettings(**given(values, *vars(ServerSettings())))
    options = given(values, "guidance", "runtime", "device") | given(values.control)
    server = PolicyServer(Policy.load(values.policy), settings, **options)
    with suppress(KeyboardInterrupt):
        asyncio.run(server.run())


def export(arguments: list[str]) -> None:
    """Write the whole guided plan as one ONNX file, checked against PyTorch."""
    parser = new_parser("export", "POLICY --out FILE.onnx")
    parser.add_argument("policy", help="A policy file, or a run's folder.")
    parser.add_argument("--out", type=str, required=True, help="The file to write.")
    parser.add_argument(
        "--texts", type=str, nargs="+", default=[], help="Store these strings' embeddings too."
    )
    add_control(parser, help=f"{GUIDANCE_HELP} Its groups each get a scale.")
    values = parse(parser, arguments)

    from cfg_policy.control.export import export

    error = export(
        values.policy, values.out, values.texts, **given(values, "guidance"), **given(values.control)
    )
    log.info(f"Wrote {values.out}. Its plans match PyTorch's to {error:.1e} of the action range.")
