"""Fits the module with our own Trainer: checkpoints, the progress bar, and stopping when it must."""

import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tqdm import tqdm

from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import atomic
from cfg_policy.log import log
from cfg_policy.settings import RunSettings, TrainerSettings
from cfg_policy.tracking.tracker import Tracker
from cfg_policy.training.datamodule import Batch, DemoDataModule
from cfg_policy.training.module import PolicyModule
from cfg_policy.training.optimizer import has_bf16


class Progress(lightning.Callback):
    """Shows and logs the mean losses since the last report."""

    def __init__(self, tracker: Tracker, settings: TrainerSettings, held_out: Batch | None) -> None:
        self.tracker, self.every, self.held_out = tracker, settings.log_every, held_out
        self.recent: list[dict[str, torch.Tensor]] = []

    def on_train_start(self, trainer: lightning.Trainer, module: lightning.LightningModule) -> None:
        self.bar = tqdm(
            initial=trainer.global_step,
            total=trainer.max_steps,
            desc="Training",
            unit="step",
            mininterval=0.5,
        )

    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, *_: Any) -> None:
        self.bar.update()
        self.recent.append(dict(trainer.callback_metrics))
        step = trainer.global_step
        if step % self.every == 0 or step == trainer.max_steps:
            means = {
                key: torch.stack([row[key] for row in self.recent]).mean().item() for key in self.recent[0]
            }
            self.recent.clear()
            self.bar.set_postfix(loss=f"{means['train/loss']:.4f}", refresh=False)
            if self.held_out and (step % (5 * self.every) == 0 or step == trainer.max_steps):
                means["validation/loss"] = module.held_out_loss(self.held_out)
            rate = trainer.optimizers[0].param_groups[0]["lr"]
            self.tracker.log(step, means | {"train/learning_rate": rate})

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "bar"):
            self.bar.close()


class Checkpoints(lightning.Callback):
    """Keeps one checkpoint, which is only ever replaced by a whole one with finite weights."""

    def __init__(self, path: Path, every: int) -> None:
        self.path, self.every = path, every

    def on_train_batch_end(
        self, trainer: lightning.Trainer, module: lightning.LightningModule, *_: Any
    ) -> None:
        step = trainer.global_step
        if step % self.every == 0 or step == trainer.max_steps or trainer.received_sigterm:
            if not all(weight.isfinite().all() for weight in module.parameters()):
                raise CfgPolicyError(f"Training diverged by step {step}. Lower optimizer.learning_rate.")
            with atomic(self.path) as draft:
                trainer.save_checkpoint(draft, weights_only=False)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # torch, zip and pickle each have exceptions of their own
        raise CfgPolicyError(f"The checkpoint {path} is damaged. Pass --overwrite to start again.") from error


def hardware(settings: TrainerSettings) -> tuple[str, Any]:
    """Lightning's accelerator and precision."""
    if settings.accelerator == "cuda" and not torch.cuda.is_available():
        raise CfgPolicyError("trainer.accelerator is cuda, but PyTorch finds no CUDA device here.")
    accelerator = "cuda" if settings.accelerator != "cpu" and torch.cuda.is_available() else "cpu"
    best = "bf16-mixed" if has_bf16(accelerator) else "32-true"
    return accelerator, best if settings.precision == "auto" else settings.precision


def fit(
    module: PolicyModule, data: DemoDataModule, settings: RunSettings, checkpoint: Path, tracker: Tracker
) -> None:
    """Train up to `settings.steps`, from the checkpoint if there is one."""
    accelerator, precision = hardware(settings.trainer)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    trainer = lightning.Trainer(
        accelerator=accelerator,
        devices=1,
        precision=precision,
        max_steps=settings.steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[
            Progress(tracker, settings.trainer, data.validation_batch()),
            Checkpoints(checkpoint, settings.trainer.checkpoint_every),
        ],
    )
    with warnings.catch_warnings():
        # Frozen encoders stay in eval mode, and batches do resume mid-epoch.
        warnings.filterwarnings("ignore", ".*(in eval mode|before the epoch ended|LeafSpec)")
        try:
            trainer.fit(
                module, data, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True
            )
        except SIGTERMException:  # which would end the process as a success
            log.warning("Stopped. Pass --resume to continue.")
            sys.exit(143)
