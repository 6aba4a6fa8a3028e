"""Between the robot's units and the network's. The statistics are buffers, so the policy file has them."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from cfg_policy.networks.cameras import crop
from cfg_policy.policy.rotations import Coordinates
from cfg_policy.settings import PolicySettings
from cfg_policy.spec import Input

MARGIN = 2.0  # standard deviations past the demonstrated range at which an input saturates


class Scaler(nn.Module):
    """Standardises the last axis, and knows its demonstrated range."""

    mean: Tensor
    std: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name, value in {"mean": 0.0, "std": 1.0, "low": -1.0, "high": 1.0}.items():
            self.register_buffer(name, torch.full((size,), value))

    def fit(self, blocks: Iterable[Tensor]) -> None:
        """Blocks (..., size), taken one at a time so that they need not fit in memory together."""
        rows = (block.reshape(-1, block.shape[-1]).numpy() for block in blocks)
        figures = [
            (np.full(r.shape[1], len(r)), r.min(0), r.max(0), r.mean(0, float), r.var(0, float)) for r in rows
        ]
        counts, lows, highs, means, variances = np.array(figures).swapaxes(0, 1)
        low, high, mean = lows.min(0), highs.max(0), np.average(means, 0, counts)
        std = np.sqrt(np.average(variances + (means - mean) ** 2, 0, counts))
        # A column that barely moves, next to both its own value and its neighbours, holds sensor noise.
        # Scaling that up to unit size would turn any later drift into a shock.
        std = np.maximum(std, np.minimum(0.01 * np.abs(mean), 0.05 * std.max()))
        std[low == high] = np.inf  # a constant says nothing, whatever it later reads
        for buffer, value in [(self.mean, mean), (self.std, std), (self.low, low), (self.high, high)]:
            buffer.copy_(torch.as_tensor(value))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The demonstrated range, standardised: two of (size,)."""
        return self(self.low), self(self.high)

    def restore(self, values: Tensor) -> Tensor:
        """Standardised (..., size) -> the robot's units, within the demonstrated range."""
        return (values * self.std.nan_to_num(posinf=0.0) + self.mean).clamp(self.low, self.high)


class Standardiser(nn.Module):
    """Takes one input from how it is stored to how its encoder sees it, with augmentation in training."""

    def __init__(self, item: Input, settings: PolicySettings) -> None:
        super().__init__()
        self.item, self.share, self.noise = item, settings.crop, settings.input_noise
        self.has_default_encoder = item.name not in settings.encoders
        self.scaler = None
        if item.kind in ("vector", "depth"):
            self.coordinates = Coordinates(item.shape[-1], item.rotations)
            self.scaler = Scaler(self.coordinates.size)

    def fit(self, blocks: Iterable[Tensor]) -> None:
        """Blocks (steps, *shape). Pictures and labels need no statistics, so theirs are never read."""
        if self.scaler is not None:
            self.scaler.fit(map(self.coordinates, blocks))

    def forward(self, values: Tensor) -> Tensor:
        """(batch, frames, *shape) -> the same, less a camera's border and with rotations unwound."""
        if self.item.is_camera:
            values = crop(values, self.share, at_random=self.training)
        if self.item.kind == "image":
            # A batch of frames is large, so this works in place, and in the type that our encoder will use.
            device = values.device.type
            is_rounded = self.has_default_encoder and torch.is_autocast_enabled(device)
            kind = torch.get_autocast_dtype(device) if is_rounded else torch.float32
            return values.to(kind, copy=True).sub_(127.5).div_(127.5)
        if self.scaler is None:
            return values
        low, high = self.scaler.bounds()
        values = self.scaler(self.coordinates(values)).clamp(low - MARGIN, high + MARGIN)
        if self.training and self.noise and self.item.kind == "vector":
            # Each frame gets its own, so that the policy cannot get by on extrapolating its last motion.
            values = values + self.noise * torch.randn_like(values)
        return values
