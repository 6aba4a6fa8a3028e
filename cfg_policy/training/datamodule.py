"""The LightningDataModule."""

import math
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import lightning
import numpy as np
import torch
from torch import Tensor

from cfg_policy.data.describe import describe
from cfg_policy.data.episodes import Demos, Episode, read_actions
from cfg_policy.data.windows import Windows
from cfg_policy.data.zarr_reader import open_demos
from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import PathLike
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import PolicySettings, check_range
from cfg_policy.spec import flatten


class Batch(NamedTuple):
    observations: list[Tensor]  # per input, (batch, frames, *shape)
    actions: Tensor  # (batch, horizon, action), in the robot's units
    seed: int  # for the step's noise, dropout and augmentation


def as_demos(episodes: Iterable[Episode]) -> Demos:
    """Checked, and with flat keys as a store has them."""
    if not isinstance(episodes, Demos):
        flat = []
        for number, episode in enumerate(episodes):
            actions = read_actions(episode, number)
            flat.append(replace(episode, observations=flatten(episode.observations), actions=actions))
        episodes = Demos(flat)
    if not episodes:
        raise CfgPolicyError("There are no episodes to train on.")
    return episodes


class DemoDataModule(lightning.LightningDataModule):
    """Serves windows of demonstrations. `policy` is a new one, shaped and scaled to fit them.

    A batch depends only on the seed, its number and the rank, so a resumed run goes on exactly.
    """

    def __init__(
        self,
        demos: PathLike | Iterable[Episode],
        settings: PolicySettings | dict[str, Any] | None = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_range(1, batch_size=batch_size)
        episodes = open_demos(demos) if isinstance(demos, str | os.PathLike) else as_demos(demos)
        settings = settings if isinstance(settings, PolicySettings) else PolicySettings(**settings or {})
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.policy = Policy(describe(episodes, settings), settings)
        self.windows = Windows(episodes, self.policy)
        self.policy.fit_scaling(
            [values.numpy() for values in self.windows.values], self.windows.actions.numpy()
        )
        self.batch_size = batch_size or (128 if self.policy.spec.has_camera else 1024)
        self.seed = seed

    def batch(self, number: int, rank: int = 0) -> Batch:
        rng = np.random.default_rng([self.seed, number, rank])
        rows = torch.from_numpy(rng.integers(len(self.windows), size=self.batch_size))
        return Batch(*self.windows[rows], seed=int(rng.integers(2**63)))

    def train_dataloader(self) -> "Batches":
        assert self.trainer is not None
        return Batches(self, self.trainer)

    @cached_property
    def checksums(self) -> list[int]:
        arrays = [self.windows.last, self.windows.actions, *self.windows.values]
        return [zlib.crc32(array.numpy().data) for array in arrays]

    def state_dict(self) -> dict[str, Any]:
        return {"checksums": self.checksums}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict != self.state_dict():
            raise CfgPolicyError("Cannot resume: the demonstrations differ from those of the checkpoint.")


class Batches:
    """An epoch of batches drawn with replacement: the whole run where only max_steps bounds it."""

    def __init__(self, data: DemoDataModule, trainer: lightning.Trainer) -> None:
        self.data, self.trainer = data, trainer

    def __len__(self) -> int:
        trainer = self.trainer
        if trainer.max_steps > 0 and trainer.max_epochs in (None, -1):
            return trainer.max_steps * trainer.accumulate_grad_batches
        return math.ceil(len(self.data.windows) / (self.data.batch_size * trainer.world_size))

    def __iter__(self) -> Iterator[Batch]:
        first = self.trainer.global_step * self.trainer.accumulate_grad_batches
        for number in range(first, first + len(self)):
            yield self.data.batch(number, self.trainer.global_rank)
