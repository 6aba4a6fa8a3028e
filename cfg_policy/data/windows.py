"""Training examples: a history of observations and the chunk of actions that follows, a batch at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from cfg_policy.data.episodes import ACTION, Episode, read_actions, read_key
from cfg_policy.errors import CfgPolicyError
from cfg_policy.policy.policy import Policy
from cfg_policy.policy.reader import NotFiniteError, check_finite
from cfg_policy.spec import Input


class Windows:
    """One window per step. At an episode's edges its first observation and its last action repeat."""

    def __init__(self, episodes: Sequence[Episode], policy: Policy) -> None:
        self.spec = policy.spec
        lengths = np.array([len(read_actions(episode, number)) for number, episode in enumerate(episodes)])
        ends = lengths.cumsum()
        self.episode = torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths))
        self.first, self.last = torch.from_numpy(ends - lengths), torch.from_numpy(ends - 1)
        self.actions = _collect(ACTION, episodes, len(self), self._actions)
        self.values = [
            _collect(
                item.name,
                episodes,
                len(lengths) if item.is_goal else len(self),
                partial(_input, policy, item),
            )
            for item in self.spec.inputs
        ]

    def __len__(self) -> int:
        return len(self.episode)

    def __getitem__(self, rows: Tensor) -> tuple[list[Tensor], Tensor]:
        """rows (batch,) -> per input (batch, frames, *shape), and actions (batch, horizon, action)."""
        now, episode = rows[:, None], self.episode[rows, None]
        past = torch.maximum(now + torch.arange(1 - self.spec.history, 1), self.first[episode])
        future = torch.minimum(now + torch.arange(self.spec.horizon), self.last[episode])
        observations = [
            _take(values, episode if item.is_goal else past[:, -item.frames :])
            for item, values in zip(self.spec.inputs, self.values, strict=True)
        ]
        return observations, _take(self.actions, future)

    def _actions(self, episode: Episode, number: int) -> np.ndarray:
        actions = read_actions(episode, number)
        if actions.shape[1] != self.spec.action_size:
            raise CfgPolicyError(f"The actions have {actions.shape[1]} columns, not {self.spec.action_size}.")
        check_finite(actions, ACTION)
        return actions.astype(np.float32)


def _input(policy: Policy, item: Input, episode: Episode, number: int) -> np.ndarray:
    values = read_key(episode, item.selector.key, number)
    if item.selector.pieces and values.shape[1:] != item.source_shape:
        raise CfgPolicyError(
            f"A step of '{item.selector.key}' has shape {values.shape[1:]}, not {item.source_shape}."
        )
    read = policy.readers[item.name](values, item.selector)
    return read[-1:] if item.is_goal else read


def _take(values: Tensor, rows: Tensor) -> Tensor:
    return values.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _collect(
    name: str, episodes: Sequence[Episode], rows: int, read: Callable[[Episode, int], np.ndarray]
) -> Tensor:
    """All episodes end to end, filled in place so that frames are never held twice."""
    whole, start = np.empty(0), 0
    for number, episode in enumerate(tqdm(episodes, desc=f"Reading {name}", unit="episode", delay=1)):
        try:
            values = read(episode, number)
        except NotFiniteError as error:
            raise CfgPolicyError(
                f"'{name}' holds a NaN or an infinity in episode {number}, step {error.row}. "
                "Mend or remove that episode."
            ) from error
        except CfgPolicyError as error:
            raise CfgPolicyError(f"In episode {number}: {error}") from error
        if number == 0:
            whole = np.empty((rows, *values.shape[1:]), values.dtype)
        whole[start : start + len(values)] = values
        start += len(values)
    return torch.from_numpy(whole)
