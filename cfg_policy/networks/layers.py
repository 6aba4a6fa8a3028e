"""Layers that several networks share."""

import math

import torch
from torch import Tensor, nn

TIME_FEATURES = 8


def time_features(t: Tensor) -> Tensor:
    """t (..., horizon) in [0, 1] -> (..., horizon, TIME_FEATURES)."""
    octaves = 2 ** torch.arange(TIME_FEATURES // 2, device=t.device)
    angles = t[..., None] * octaves * (math.pi / 2)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


class Residual(nn.Module):
    """A pre-norm feed-forward block: (..., width) -> (..., width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.feed = perceptron(width, 2 * width, width)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.feed(self.norm(features))


class Gated(nn.Module):
    """A pre-norm block in which one half of the hidden features scales the other (SwiGLU)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = max(32, width * 7 // 5 // 32 * 32)
        self.norm = nn.LayerNorm(width)
        self.gate, self.value = nn.Linear(width, hidden), nn.Linear(width, hidden)
        self.output = nn.Linear(hidden, width)

    def forward(self, features: Tensor) -> Tensor:
        """(..., width) -> (..., width)."""
        normed = self.norm(features)
        return features + self.output(nn.functional.silu(self.gate(normed)) * self.value(normed))


class Head(nn.Module):
    """The last layer, (..., width) -> (..., outputs), in float32: bf16 has too few digits for a command."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.linear = nn.Linear(width, outputs)

    def forward(self, features: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(features.device.type):
            return self.linear(self.norm(features))
        with torch.autocast(features.device.type, enabled=False):
            return self(features.float())
