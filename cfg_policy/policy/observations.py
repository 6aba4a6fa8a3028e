"""Finding a policy's inputs in an observation."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from cfg_policy.errors import CfgPolicyError
from cfg_policy.spec import Input, Selector


def as_array(value: Any, name: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    try:
        return np.asarray(value)
    except ValueError as error:
        raise CfgPolicyError(f"'{name}' is not an array: its rows differ in length.") from error


def locate(
    inputs: Iterable[Input], observation: Mapping[str, Any], env_map: Mapping[str, str]
) -> dict[str, Selector]:
    """Where a flat observation holds each input: as mapped, or under its name or its recorded key."""
    inputs = list(inputs)
    sole_key = len({item.selector.key for item in inputs if not item.is_goal}) == 1
    found = {}
    for item in inputs:
        places = [Selector.parse(env_map[item.name])] if item.name in env_map else []
        places.append(Selector(item.name))
        if not item.is_goal:
            places += [Selector(item.selector.key)] + [Selector("")] * sole_key
        if place := next((place for place in places if place.key in observation), None):
            found[item.name] = place
    if missing := [env_map.get(item.name, item.name) for item in inputs if item.name not in found]:
        has = "is a bare array" if "" in observation else f"has {sorted(observation)}"
        raise CfgPolicyError(
            f"The observation lacks {missing}: it {has}, and the policy's inputs are "
            f"{[item.name for item in inputs]}. Rename the keys, say in env_map where each input is, "
            "or declare a sensor absent."
        )
    return found
