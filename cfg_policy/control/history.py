"""What each robot has seen lately."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cfg_policy.errors import CfgPolicyError
from cfg_policy.policy.description import Description
from cfg_policy.policy.observations import as_array, locate
from cfg_policy.spec import Input, Selector, flatten


class History:
    def __init__(self, policy: Description, inputs: Sequence[Input], num_envs: int | None) -> None:
        self.policy, self.inputs, self.num_envs = policy, inputs, num_envs
        self.readers = [policy.readers[item.name] for item in inputs]
        self.frames = [
            np.zeros((num_envs or 1, item.frames, *item.shape), reader.dtype)
            for item, reader in zip(inputs, self.readers, strict=True)
        ]
        self._keys: set[str] | None = None
        self._places: list[Selector] = []

    def read(self, observation: Any) -> list[np.ndarray]:
        """Per input, (batch, *shape). Nothing is kept, so a bad observation leaves no trace."""
        flat = flatten(observation)
        if flat.keys() != self._keys:
            self._places = list(locate(self.inputs, flat, self.policy.env_map).values())
            self._keys = set(flat)
        frames = []
        for reader, place in zip(self.readers, self._places, strict=True):
            values = as_array(flat[place.key], reader.item.name)
            if self.num_envs is None:
                values = values[None]
            elif values.shape[:1] != (self.num_envs,):
                raise CfgPolicyError(
                    f"'{reader.item.name}' has shape {values.shape}, "
                    f"but must start with num_envs = {self.num_envs}."
                )
            frames.append(reader(values, place))
        return frames

    def push(self, frames: list[np.ndarray]) -> None:
        for history, frame in zip(self.frames, frames, strict=True):
            history[:, :-1] = history[:, 1:]
            history[:, -1] = frame

    def start(self, members: np.ndarray) -> None:
        """Before an episode's start, its first observation repeats."""
        for history in self.frames:
            history[members] = history[members, -1:]

    def of(self, members: np.ndarray) -> list[np.ndarray]:
        """Per input, a copy (members, frames, *shape)."""
        return [history[members] for history in self.frames]
