"""The LightningDataModule."""

import hashlib
import math
import os
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from itertools import zip_longest
from typing import Any, NamedTuple

import lightning
import numpy as np
import torch
from torch import Tensor

from cfg_policy.data.describe import describe
from cfg_policy.data.episodes import Episode, as_demos
from cfg_policy.data.opening import open_demos
from cfg_policy.data.sensors import choose_sensors
from cfg_policy.data.split import hold_out
from cfg_policy.data.statistics import fit_statistics
from cfg_policy.data.windows import Windows
from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import PathLike
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import QUALITY, PolicySettings, check_range
from cfg_policy.training.quality import good_steps
from cfg_policy.training.warm_start import warm_start


class Batch(NamedTuple):
    observations: list[Tensor]  # per input, (batch, frames, *shape)
    actions: Tensor  # (batch, horizon, action), in the robot's units
    seed: int  # for the step's noise, dropout and augmentation


class DemoDataModule(lightning.LightningDataModule):
    """Serves windows of demonstrations. `policy` is a new one, shaped and scaled to fit them.

    `validation` is the share of the episodes to hold out, and `init` a policy whose weights to start from.
    `device`, cpu or cuda, is where advantages are estimated, if the settings ask for them.
    A batch depends only on the seed, its number and the rank, so a resumed run goes on exactly.
    """

    def __init__(
        self,
        demos: PathLike | Iterable[Episode],
        settings: PolicySettings | dict[str, Any] | None = None,
        batch_size: int | None = None,
        seed: int = 0,
        validation: float = 0.0,
        init: Policy | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__()
        check_range(1, batch_size=batch_size)
        check_range(0, 0.9, validation=validation)
        self.demos = as_demos(open_demos(demos) if isinstance(demos, str | os.PathLike) else demos)
        settings = settings if isinstance(settings, PolicySettings) else PolicySettings(**settings or {})
        if settings.inputs is None:
            settings = choose_sensors(self.demos).applied_to(settings)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.policy = Policy(describe(self.demos, settings), settings)
        self.policy.env_map = dict(init.env_map) if init else {}
        self.windows = Windows(self.demos, self.policy)
        self.batch_size = batch_size or (128 if self.policy.spec.has_camera else 1024)
        self.seed = seed

        self.held_out = hold_out(self.demos, self.windows, validation)  # per episode
        self.rows = np.flatnonzero(~self.held_out[self.windows.episode])
        weights = np.array([episode.weight for episode in self.demos])[self.windows.episode[self.rows]]
        self.chances = weights.cumsum() / weights.sum() if np.ptp(weights) else None
        fit_statistics(self.policy, self.windows, self.rows)
        digests = {
            episode.digest for episode, held in zip(self.demos, self.held_out, strict=True) if not held
        }
        self.policy.demonstrated.episodes = sorted(
            digests | set(init.demonstrated.episodes or () if init else ())
        )
        self.policy.demonstrated.fingerprint = hashlib.sha256(repr(self.checksums).encode()).hexdigest()[:16]
        if init:
            warm_start(self.policy, init)
        if settings.quality:
            device = device or ("cuda" if torch.cuda.is_available() else "cpu")
            is_tuning = init is not None and init.settings.quality is not None
            self.windows.values[QUALITY] = good_steps(
                self.demos, self.windows, self.rows, self.policy, self.batch_size, seed, device, is_tuning
            )

    def batch(self, number: int, rank: int = 0) -> Batch:
        rng = np.random.default_rng([self.seed, number, rank])
        if self.chances is None:
            drawn = rng.integers(len(self.rows), size=self.batch_size)
        else:
            drawn = self.chances[:-1].searchsorted(rng.random(self.batch_size))
        return Batch(*self.windows[self.rows[drawn]], seed=int(rng.integers(2**63)))

    def validation_batch(self) -> Batch | None:
        """Windows spread evenly over the held-out episodes, and always the same."""
        rows = np.flatnonzero(self.held_out[self.windows.episode])
        spread = np.linspace(0, len(rows) - 1, 2 * self.batch_size).astype(int)
        return Batch(*self.windows[rows[spread]], seed=0) if len(rows) else None

    def train_dataloader(self) -> "Batches":
        assert self.trainer is not None
        if (device := self.trainer.strategy.root_device).type == "cuda" and not self.windows.resident:
            self.windows.move_frames(device, room=torch.cuda.mem_get_info(device)[0] / 3)
        return Batches(self, self.trainer)

    @cached_property
    def checksums(self) -> list[int]:
        windows = self.windows
        arrays = [
            [windows.last],
            [windows.actions],
            *(windows.blocks(item.name) for item in windows.spec.sensed()),
        ]
        arrays += [] if self.chances is None else [[self.chances]]
        return [reduce(lambda before, block: zlib.crc32(block.data, before), blocks, 0) for blocks in arrays]

    def state_dict(self) -> dict[str, Any]:
        return {"checksums": self.checksums}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        parts = ["the episodes' lengths", "the actions", *(f"'{i.name}'" for i in self.policy.spec.sensed())]
        for part, before, now in zip_longest(
            [*parts, "the weights"], state_dict["checksums"], self.checksums
        ):
            if before != now:
                raise CfgPolicyError(
                    f"Cannot resume: the demonstrations differ from the checkpoint's, in {part}."
                )


class Batches:
    """An epoch of batches drawn with replacement: the whole run where only max_steps bounds it."""

    def __init__(self, data: DemoDataModule, trainer: lightning.Trainer) -> None:
        self.data, self.trainer = data, trainer

    def __len__(self) -> int:
        trainer = self.trainer
        if trainer.max_steps > 0 and trainer.max_epochs in (None, -1):
            return trainer.max_steps * trainer.accumulate_grad_batches
        return math.ceil(len(self.data.rows) / (self.data.batch_size * trainer.world_size))

    def __iter__(self) -> Iterator[Batch]:
        first = self.trainer.global_step * self.trainer.accumulate_grad_batches
        for number in range(first, first + len(self)):
            yield self.data.batch(number, self.trainer.global_rank)
