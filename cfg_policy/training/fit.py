"""Fits the module with our own Trainer."""

import logging
import warnings
from pathlib import Path
from typing import Any

import lightning
import torch

from cfg_policy.errors import CfgPolicyError
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import RunSettings
from cfg_policy.tracking.tracker import Tracker
from cfg_policy.training.callbacks import AtomicCheckpoints, Checkpoints, Progress
from cfg_policy.training.datamodule import DemoDataModule
from cfg_policy.training.devices import hardware
from cfg_policy.training.module import PolicyModule


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # torch, zip and pickle each have exceptions of their own
        raise CfgPolicyError(f"The checkpoint {path} is damaged. Pass --overwrite to start again.") from error


def fit(
    data: DemoDataModule, settings: RunSettings, checkpoint: Path, resume: bool, tracker: Tracker | None
) -> tuple[Policy, float]:
    """Train up to `settings.steps`. Gives the averaged policy and the seconds of all sittings together."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    module, options = PolicyModule(data.policy, settings.optimizer), hardware(settings)
    options["plugins"].append(AtomicCheckpoints())
    data.batch_size = max(1, data.batch_size // (options["devices"] * options["num_nodes"]))
    progress = [Progress(tracker, settings.trainer.log_every, data.validation_batch())] if tracker else []
    trainer = lightning.Trainer(
        max_steps=settings.steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[*progress, Checkpoints(checkpoint, settings.trainer.checkpoint_every)],
        **options,
    )
    with warnings.catch_warnings():
        # Frozen encoders stay in eval mode, batches do resume mid-epoch, and only one process reports.
        warnings.filterwarnings(
            "ignore", ".*(in eval mode|before the epoch ended|LeafSpec|when using `ckpt_path`)"
        )
        trainer.fit(module, data, ckpt_path=checkpoint if resume else None, weights_only=True)
    return module.averaged_policy(), progress[0].seconds if progress else 0.0
