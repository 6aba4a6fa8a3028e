"""Serves plans over openpi's websocket protocol. It keeps no state: each request carries its own history."""

import asyncio
import hmac
import ipaddress
import json
import logging
import math
import socket
import sys
import time
from contextlib import suppress
from dataclasses import asdict, replace
from http import HTTPStatus
from typing import Any

import numpy as np
from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from cfg_policy.control.controller import action_bounds
from cfg_policy.control.protocol import API_KEY_VARIABLE, IS_READ, pack, unpack
from cfg_policy.control.runtimes import Device, LocalPlanner
from cfg_policy.control.timeline import Timeline
from cfg_policy.errors import CfgPolicyError
from cfg_policy.log import log
from cfg_policy.policy.observations import as_array, locate
from cfg_policy.policy.policy import Policy
from cfg_policy.policy.reader import picture_shape
from cfg_policy.settings import Runtime, ServerSettings
from cfg_policy.spec import Input, flatten

SPARE_BYTES = 16 * 2**20  # for keys that a robot sends and the policy does not use


class PolicyServer:
    def __init__(
        self,
        policy: Policy,
        settings: ServerSettings,
        device: Device = None,
        runtime: Runtime = "auto",
        **control: Any,
    ) -> None:
        if not settings.api_key and not _is_loopback(settings.host):
            raise CfgPolicyError(
                f"'{settings.host}' is open to other machines. Set a key in ${API_KEY_VARIABLE}."
            )
        self.settings, self.control = settings, policy.control_with(**control)
        self.replan_every = Timeline(policy.spec, self.control, 1, 0).replan_every
        self.plans = LocalPlanner(policy, self.control, 1, device, runtime)
        self.policy, self.bounds = self.plans.policy, action_bounds(policy, None)
        floats = sum(policy.spec.history * math.prod(item.source_shape) for item in policy.spec.inputs)
        self.max_bytes = settings.max_message_bytes or SPARE_BYTES + 4 * floats
        self.greeting = pack(self._metadata())
        self.clients: set[ServerConnection] = set()
        blank = self.policy.blank_arguments(self.plans.planner, 1)
        self.plans.runtime([argument.numpy() for argument in blank])  # so that the first client does not wait

    def _metadata(self) -> dict[str, Any]:
        policy, spec = self.policy, self.policy.spec
        described = {
            "spec": asdict(spec),
            "control": asdict(self.control),
            "env_map": policy.env_map,
            "action_bounds": policy.action_bounds,
            "demonstrated": asdict(replace(policy.demonstrated, episodes=None)),
            "noise_shape": self.plans.noise_shape,
        }
        return {
            "inputs": {item.name: (item.frames, *item.shape) for item in self.plans.planner.inputs},
            "history": spec.history,
            "action_horizon": spec.horizon - self.control.lead,
            "replan_every": self.replan_every,
            "control_period": spec.control_period,
            "max_message_bytes": self.max_bytes,
            "cfg_policy": json.dumps(described),
        }

    def answer(self, message: bytes | str) -> bytes:
        start = time.perf_counter()
        if isinstance(message, str):
            raise CfgPolicyError("A request must be a binary msgpack frame, not text.")
        flat, inputs = flatten(unpack(message)), self.plans.planner.inputs
        worded = [item.name for item in inputs if self.policy.readers[item.name].reads_strings]
        if len(worded) == 1 and "prompt" in flat:  # openpi's name for the instruction
            flat.setdefault(worded[0], flat["prompt"])
        places = locate(inputs, flat, {} if flat.get(IS_READ) is True else self.policy.env_map)
        stacks = {places[item.name].key: _stack(flat[places[item.name].key], item)[None] for item in inputs}
        seed, noise, prefix = (
            None if key in stacks else flat.get(key) for key in ("seed", "noise", "prefix")
        )
        if not isinstance(seed, int | np.integer | None):
            raise CfgPolicyError("seed must be a whole number.")
        noise, prefix = (None if v is None else as_array(v, "noise or prefix")[None] for v in (noise, prefix))
        request = self.policy.request(
            self.plans.planner, stacks, places, None if seed is None else int(seed), noise, prefix
        )
        plan = self.plans(request)[0].clip(*self.bounds)
        timing = {"infer_ms": 1e3 * (time.perf_counter() - start)}
        return pack({"actions": plan[self.control.lead :], "plan": plan, "server_timing": timing})

    async def listen(self) -> Server:
        quiet = logging.getLogger(f"{__name__}.websockets")
        quiet.setLevel(logging.CRITICAL)  # or each stray connection prints a traceback
        return await serve(
            self._converse,
            self.settings.host,
            self.settings.port,
            process_request=self._admit,
            compression=None,
            max_size=self.max_bytes,
            max_queue=1,
            close_timeout=2,
            logger=quiet,
        )

    async def run(self) -> None:
        async with await self.listen() as server:
            port = next(iter(server.sockets)).getsockname()[1]
            log.info(
                f"Serving on ws://{self.settings.host}:{port} for up to "
                f"{self.settings.max_connections} clients, with messages of up to {self.max_bytes:,} bytes."
            )
            sys.stdout.flush()
            await server.serve_forever()

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if key := self.settings.api_key:
            offered = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
            if not hmac.compare_digest(offered, f"Api-Key {key}".encode()):
                return connection.respond(HTTPStatus.UNAUTHORIZED, "Send 'Authorization: Api-Key <key>'.\n")
        elif "Origin" in request.headers:  # any page open in a browser could otherwise reach loopback
            return connection.respond(HTTPStatus.FORBIDDEN, "Requests from web pages need an API key.\n")
        if len(self.clients) >= self.settings.max_connections:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "Too many clients.\n")
        return None

    async def _converse(self, connection: ServerConnection) -> None:
        self.clients.add(connection)
        try:
            with suppress(ConnectionClosed):
                await connection.send(self.greeting)
                await connection.send(await self._answer_until_error(connection))
                await connection.close(CloseCode.INTERNAL_ERROR, "See the previous frame.")
        finally:
            self.clients.discard(connection)

    async def _answer_until_error(self, connection: ServerConnection) -> str:
        while True:
            message = await connection.recv()
            try:
                reply = self.answer(message)
            except CfgPolicyError as error:
                return str(error)[:2000]
            except Exception as error:  # the details stay on this side
                log.warning(f"A request failed: {error!r:.500}")
                return "The server could not answer this request."
            del message
            await connection.send(reply)
            await asyncio.sleep(0)  # a client that sends without pause must not starve the others


def _stack(value: Any, item: Input) -> np.ndarray:
    """-> (history, ...). A single step will do only where the policy sees no more."""
    values = as_array(value, item.name)
    sizes = picture_shape(item.source_shape), item.shape
    is_frame = item.is_camera and picture_shape(values.shape) in sizes
    if not is_frame and values.shape not in (item.source_shape, item.shape):
        return values
    if item.frames > 1:
        raise CfgPolicyError(
            f"'{item.name}' is a single step, but this policy needs the last {item.frames}, and the "
            f"server keeps no history. Stack them, oldest first, as {(item.frames, *values.shape)}."
        )
    return values[None]


def _is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return False
