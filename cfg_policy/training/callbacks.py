"""What happens between training steps: reports, checkpoints, and stopping when asked."""

import io
import math
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor
from tqdm import tqdm

from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import atomic
from cfg_policy.log import log
from cfg_policy.tracking.tracker import Tracker
from cfg_policy.training.datamodule import Batch

REPORTS_PER_VALIDATION = 5
STEPS_PER_VOTE = 10  # several processes agree on stopping only this often, since that makes them wait


def diverged(step: int) -> CfgPolicyError:
    return CfgPolicyError(
        f"Training diverged by step {step}; any checkpoint is older. Lower optimizer.learning_rate."
    )


class Progress(lightning.Callback):
    """Shows and logs the mean losses since the last report, and times the training."""

    def __init__(self, tracker: Tracker, every: int, held_out: Batch | None) -> None:
        self.tracker, self.every, self.held_out = tracker, every, held_out
        self.recent: list[dict[str, Tensor]] = []
        self.earlier_seconds, self.start = 0.0, time.perf_counter()
        self.bar = tqdm(disable=True)

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.perf_counter() - self.start

    def state_dict(self) -> dict[str, Any]:
        return {"recent": self.recent, "seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.recent, self.earlier_seconds = state_dict["recent"], state_dict["seconds"]

    def on_train_start(self, trainer: lightning.Trainer, module: lightning.LightningModule) -> None:
        self.start = time.perf_counter()
        self.recent = module.transfer_batch_to_device(self.recent, module.device, 0)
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
        if step % self.every and step < trainer.max_steps:
            return
        means = {key: torch.stack([row[key] for row in self.recent]).mean().item() for key in self.recent[0]}
        if not all(map(math.isfinite, means.values())):
            raise diverged(step)
        self.recent = []
        self.bar.set_postfix(loss=f"{means['train/loss']:.4f}", refresh=False)
        if self.held_out and (step % (REPORTS_PER_VALIDATION * self.every) == 0 or step == trainer.max_steps):
            means["validation/loss"] = module.held_out_loss(self.held_out)
        self.tracker.log(step, means | {"train/learning_rate": trainer.optimizers[0].param_groups[0]["lr"]})

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        self.bar.close()


class Checkpoints(lightning.Callback):
    """Keeps one checkpoint with finite weights. SIGTERM and Ctrl-C write it, and then end the process."""

    def __init__(self, path: Path, every: int) -> None:
        self.path, self.every = path, every
        self.signal = 0
        self.handlers: dict[signal.Signals, Any] = {}

    def on_train_start(self, *_: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            self.handlers = {
                number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)
            }

    def _note(self, number: int, _: object) -> None:
        if self.signal == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signal = number

    def on_train_batch_end(
        self, trainer: lightning.Trainer, module: lightning.LightningModule, *_: Any
    ) -> None:
        step, stop = trainer.global_step, self.signal or signal.SIGTERM * trainer.received_sigterm
        if trainer.world_size > 1:
            votes = (
                None if step % STEPS_PER_VOTE else module.all_gather(torch.tensor(stop, device=module.device))
            )
            stop = int(votes.max()) if isinstance(votes, Tensor) else 0
        if step % self.every == 0 or step == trainer.max_steps or stop:
            if not all(weight.isfinite().all() for weight in module.parameters()):
                raise diverged(step)
            trainer.save_checkpoint(self.path, weights_only=False)
        if stop:
            _exit(stop, step)

    def on_train_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if self.signal:  # it came during the last save
            _exit(self.signal, trainer.global_step)
        self.on_exception()

    def on_exception(self, *_: Any) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)


def _exit(number: int, step: int) -> None:
    log.warning(f"Stopped and saved at step {step}. Pass --resume to continue.")
    sys.exit(128 + number)


class AtomicCheckpoints(TorchCheckpointIO):
    """Lightning's own goes through the temporary folder, and may swallow an error."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        content = io.BytesIO()  # saving straight to a file would hide a full disk's error
        torch.save(checkpoint, content)
        try:
            with atomic(Path(path)) as draft:
                draft.write_bytes(content.getbuffer())
        except OSError as error:
            raise CfgPolicyError(
                f"Cannot write {path}: {error.strerror}. Mend that, then --resume from the previous one."
            ) from error
