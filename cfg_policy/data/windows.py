"""Training examples: a history of observations and the chunk of actions that follows, a batch at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from cfg_policy.data.columns import in_blocks
from cfg_policy.data.episodes import Episode
from cfg_policy.data.prepare import not_finite, prepare
from cfg_policy.errors import CfgPolicyError
from cfg_policy.policy.actions import at_rest
from cfg_policy.policy.policy import Policy
from cfg_policy.policy.reader import NotFiniteError, check_finite
from cfg_policy.spec import ACTION, Input


class Windows:
    """One window per step. Before an episode its first observation repeats, and after it the robot rests."""

    def __init__(self, episodes: Sequence[Episode], policy: Policy, absent: Sequence[str] = ()) -> None:
        self.spec, self.readers = policy.spec, policy.readers
        self.lengths = np.array([len(episode) for episode in episodes])
        self.last = self.lengths.cumsum() - 1
        self.first = self.last - self.lengths + 1
        self.episode = np.repeat(np.arange(len(episodes)), self.lengths)
        self.actions = np.concatenate([self._actions(episode) for episode in episodes])
        inputs = self.spec.sensed(absent)
        self.values = {
            item.name: prepare(episodes, self.readers[item.name], policy.env_map) for item in inputs
        }
        self.resident: dict[str, Tensor] = {}  # copies on the training device
        # A text input holds each step's place among its distinct strings, which are embedded once.
        self.texts: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for item in inputs:
            if item.kind == "text":
                texts, self.values[item.name] = np.unique(self.values[item.name], return_inverse=True)
                self.texts[item.name] = texts, policy.embed(texts)

    def __len__(self) -> int:
        return len(self.episode)

    def __getitem__(self, rows: np.ndarray) -> tuple[list[Tensor], Tensor]:
        """rows (batch,) -> per input (batch, frames, *shape), and actions (batch, horizon, action)."""
        return [self.history(item, rows) for item in self.spec.inputs], self.chunks(rows)

    def history(self, item: Input, rows: np.ndarray) -> Tensor:
        episode = self.episode[rows][:, None]
        past = np.maximum(rows[:, None] + np.arange(1 - item.frames, 1), self.first[episode])
        steps = episode if item.is_goal else past
        if (copy := self.resident.get(item.name)) is not None:
            return copy[torch.from_numpy(steps).to(copy.device, non_blocking=True)]
        return torch.from_numpy(self.take(item.name, steps))

    def move_frames(self, device: torch.device, room: float) -> None:
        """Keep cameras on the device while they fit in `room` bytes. The other inputs are cheap to send."""
        for item in self.spec.inputs:
            if item.is_camera and (room := room - self.values[item.name].nbytes) >= 0:
                blocks = [torch.from_numpy(block).to(device) for block in self.blocks(item.name)]
                self.resident[item.name] = torch.cat(blocks)

    def chunks(self, rows: np.ndarray) -> Tensor:
        future, last = rows[:, None] + np.arange(self.spec.horizon), self.last[self.episode[rows]][:, None]
        chunks = self.actions.take(np.minimum(future, last), axis=0)
        if any(self.spec.is_motion):
            chunks[future > last] = at_rest(chunks[future > last], self.spec)
        return torch.from_numpy(chunks)

    def take(self, name: str, rows: np.ndarray) -> np.ndarray:
        """rows (...) of one input -> (..., *shape)."""
        values = self.values[name].take(rows, axis=0)
        return self.texts[name][1].take(values, axis=0) if name in self.texts else values

    def raw(self, name: str, rows: np.ndarray) -> np.ndarray:
        """One input at the steps (count,), as a controller takes it."""
        values = self.values[name][self.episode[rows] if self.spec.input(name).is_goal else rows]
        return self.texts[name][0][values] if name in self.texts else self.readers[name].unread(values)

    def blocks(self, name: str, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """One input at the given steps, or at all, a block at a time."""
        rows = np.arange(len(self)) if rows is None else rows
        rows = np.unique(self.episode[rows]) if self.spec.input(name).is_goal else rows
        return (self.take(name, part) for part in in_blocks(rows, self.take(name, rows[:1]).nbytes))

    def _actions(self, episode: Episode) -> np.ndarray:
        if (columns := episode.actions.shape[1]) != self.spec.action_size:
            raise CfgPolicyError(
                f"In {episode.name}: the actions have {columns} columns, not {self.spec.action_size}."
            )
        try:
            check_finite(episode.actions, ACTION)
        except NotFiniteError as error:
            raise not_finite(ACTION, episode, error.row) from error
        return episode.actions.astype(np.float32)
