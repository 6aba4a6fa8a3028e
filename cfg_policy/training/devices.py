"""Which hardware a run uses, and which of its processes this is."""

import os
from typing import Any

import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only

from cfg_policy.errors import CfgPolicyError
from cfg_policy.settings import RunSettings
from cfg_policy.training.optimizer import has_bf16


def is_first_process() -> bool:
    """Only the first writes, logs and evaluates."""
    return not rank_zero_only.rank  # type: ignore[attr-defined]


def layout(settings: RunSettings) -> tuple[int, int]:
    """Devices per node, and nodes: as set, or as torchrun or SLURM started the processes."""
    devices, nodes = 1, 1
    if "LOCAL_WORLD_SIZE" in os.environ:
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // devices
    elif SLURMEnvironment.detect():
        nodes = int(os.environ.get("SLURM_NNODES", 1))
        devices = int(os.environ["SLURM_NTASKS"]) // nodes
    return settings.trainer.devices or devices, nodes


def hardware(settings: RunSettings) -> dict[str, Any]:
    """The Trainer's arguments."""
    wanted, gpus, (devices, nodes) = settings.trainer, torch.cuda.device_count(), layout(settings)
    accelerator = "cuda" if wanted.accelerator == "cuda" or (wanted.accelerator == "auto" and gpus) else "cpu"
    if accelerator == "cuda" and gpus < devices:
        raise CfgPolicyError(f"The run needs {devices} CUDA devices, but PyTorch finds {gpus} here.")
    best = "bf16-mixed" if has_bf16(accelerator) else "32-true"
    # Only a pretrained trunk has weights that the loss never reaches. Buffers never change.
    spread = DDPStrategy(find_unused_parameters=settings.policy.finetune, broadcast_buffers=False)
    return {
        "accelerator": accelerator,
        "devices": devices,
        "num_nodes": nodes,
        "strategy": spread if devices * nodes > 1 else "auto",
        "precision": best if wanted.precision == "auto" else wanted.precision,
        # Lightning's own requeue would write a checkpoint that --resume does not know.
        "plugins": [SLURMEnvironment(auto_requeue=False)] if SLURMEnvironment.detect() else [],
    }
