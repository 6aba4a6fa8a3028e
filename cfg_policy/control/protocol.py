"""openpi's wire format: msgpack, with each array as a map of its bytes, type and shape. No pickle."""

import re
from typing import Any

import msgpack
import numpy as np

from cfg_policy.errors import CfgPolicyError

API_KEY_VARIABLE = "CFG_POLICY_API_KEY"
IS_READ = "cfg_policy_inputs"  # in a request: the inputs are under their own names, past any env_map
PLAIN_TYPE = re.compile(r"[<>|=]?([biuf]\d{1,2}|[US]\d{1,4})")
MOST_ITEMS = 100_000  # in a message's lists and maps; each costs far more memory than its byte on the wire
LONGEST_STRING = 10_000


def pack(message: dict[str, Any]) -> bytes:
    return msgpack.packb(message, default=_array_as_map)


def unpack(data: bytes, longest_string: int = LONGEST_STRING) -> dict[str, Any]:
    items = 0

    def counted(container: Any) -> Any:
        nonlocal items
        if (items := items + 1 + len(container)) > MOST_ITEMS:
            raise ValueError(f"it has over {MOST_ITEMS} items; send arrays, not lists")
        return _map_as_array(container) if isinstance(container, dict) else container

    try:
        # msgpack allots a list before reading it, so the length of each is bounded too.
        limits = {"max_array_len": 4096, "max_map_len": 4096, "max_str_len": longest_string}
        message = msgpack.unpackb(data, object_hook=counted, list_hook=counted, **limits)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise CfgPolicyError(
            f"The message is not valid: {str(error)[:200] or type(error).__name__}."
        ) from error
    if not isinstance(message, dict):
        raise CfgPolicyError("A message must be a map.")
    return message


def _array_as_map(value: np.ndarray) -> dict[bytes, Any]:
    value = value.astype(str) if value.dtype == object else value
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def _map_as_array(value: dict) -> Any:
    if b"__ndarray__" not in value and b"__npgeneric__" not in value:
        return value
    if not PLAIN_TYPE.fullmatch(value[b"dtype"]):
        raise ValueError("arrays must hold numbers or strings")
    if b"__npgeneric__" in value:
        return np.dtype(value[b"dtype"]).type(value[b"data"])
    return np.frombuffer(value[b"data"], value[b"dtype"]).reshape(value[b"shape"])
