"""Plans through `cfg-policy serve`, so that a robot's computer needs neither the weights nor a GPU."""

import json
import os
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

from cfg_policy.control.protocol import API_KEY_VARIABLE, IS_READ, pack, unpack
from cfg_policy.errors import CfgPolicyError
from cfg_policy.policy.description import Bounds, Demonstrated, Description
from cfg_policy.policy.policy import Request
from cfg_policy.settings import ControlSettings, validated
from cfg_policy.spec import Spec

PATIENCE_SECONDS = 10
OWN_SETTINGS = ("replan_every", "lead", "commit", "continuity")  # the others shape the server's graph


@dataclass
class Greeting:
    spec: Spec
    control: ControlSettings
    env_map: dict[str, str]
    action_bounds: Bounds | None
    demonstrated: Demonstrated
    noise_shape: tuple[int, int, int]


class RemotePlanner:
    """Request -> chunks (batch, horizon, action). After a failure, the next request connects again."""

    def __init__(self, url: str, api_key: str | None, overrides: dict[str, Any]) -> None:
        if fixed := [
            name for name, value in overrides.items() if value is not None and name not in OWN_SETTINGS
        ]:
            raise CfgPolicyError(f"The server decides {fixed}. Give such settings to 'cfg-policy serve'.")
        self.url, self.key = url, api_key or os.environ.get(API_KEY_VARIABLE)
        self.connection: ClientConnection | None = None
        self.open = ExitStack()
        self.described = self._connect()
        greeting = validated(Greeting, json.loads(self.described), f"The policy at {url}")
        self.policy = policy = Description(greeting.spec)
        policy.control, policy.env_map = greeting.control, greeting.env_map
        policy.action_bounds, policy.demonstrated = greeting.action_bounds, greeting.demonstrated
        self.noise_shape = greeting.noise_shape
        self.readers = [policy.readers[item.name] for item in policy.spec.sensed(policy.control.absent)]

    def __call__(self, request: Request) -> np.ndarray:
        if self.connection is None and self._connect() != self.described:
            self.close()
            raise CfgPolicyError(f"{self.url} now serves another policy. Make a new controller.")
        chunks = []
        for member, length in enumerate(request.committed):
            seen = zip(self.readers, request.values, strict=True)
            message = {
                IS_READ: True,
                "noise": request.noise[member],
                "prefix": request.prefix[member, :length],
            }
            message |= {reader.item.name: reader.unread(values[member]) for reader, values in seen}
            chunks.append(self._exchange(pack(message))["plan"])
        return np.stack(chunks)

    def close(self) -> None:
        self.open.close()
        self.connection = None

    def _connect(self) -> str:
        headers = {"Authorization": f"Api-Key {self.key}"} if self.key else None
        options: dict[str, Any] = {"compression": None, "max_size": 2**26, "proxy": None, "close_timeout": 1}
        try:
            self.connection = self.open.enter_context(
                connect(self.url, additional_headers=headers, **options)
            )
        except (OSError, WebSocketException) as error:
            hint = f" Pass api_key, or set ${API_KEY_VARIABLE}." if "401" in str(error) else ""
            raise CfgPolicyError(f"Cannot connect to {self.url}: {error}.{hint}") from error
        if "cfg_policy" not in (metadata := self._exchange(None)):
            self.close()
            raise CfgPolicyError(f"{self.url} is not a cfg-policy server.")
        return metadata["cfg_policy"]

    def _exchange(self, message: bytes | None) -> dict[str, Any]:
        connection = self.connection
        assert connection is not None
        try:
            if message is not None:
                connection.send(message)
            reply = connection.recv(PATIENCE_SECONDS)
        except BaseException as error:  # a reply that came later would be taken for the next request's
            self.close()
            if isinstance(error, OSError | WebSocketException):
                raise CfgPolicyError(f"Lost the server at {self.url}: {error}") from error
            raise
        if isinstance(reply, str):
            self.close()
            raise CfgPolicyError(f"{self.url} refused the request: {reply}")
        return unpack(reply, longest_string=len(reply))
