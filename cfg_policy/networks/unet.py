"""A 1-D U-Net along the chunk's time axis, modulated by the condition."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from cfg_policy.networks.layers import TIME_FEATURES, Head, perceptron, time_features


class Block(nn.Module):
    """Two convolutions, with the context scaling and shifting the features between them."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.first = nn.Sequential(
            nn.GroupNorm(1, channels), nn.Conv1d(channels, channels, kernel_size=3, padding=1)
        )
        self.modulation = nn.Linear(width, 2 * channels)
        self.second = nn.Sequential(nn.SiLU(), nn.Conv1d(channels, channels, kernel_size=3, padding=1))

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        """features (batch, channels, length), context (batch, width) -> like features."""
        scale, shift = self.modulation(context)[..., None].chunk(2, dim=1)
        return features + self.second(self.first(features) * (1 + scale) + shift)


class Level(nn.Module):
    """One resolution of the U, with the coarser ones inside it."""

    def __init__(self, channels: list[int], width: int, blocks: int) -> None:
        super().__init__()
        here, *coarser = channels
        self.before = nn.ModuleList(Block(here, width) for _ in range(blocks))
        self.inner = Level(coarser, width, blocks) if coarser else None
        if coarser:
            self.down = nn.Conv1d(here, coarser[0], kernel_size=2, stride=2)
            self.up = nn.Conv1d(coarser[0], 2 * here, kernel_size=1)
            self.after = nn.ModuleList(Block(here, width) for _ in range(blocks))

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        """features (batch, channels, length), context (batch, width) -> like features."""
        for block in self.before:
            features = block(features, context)
        if self.inner is None:
            return features
        length = features.shape[-1]
        coarse = self.inner(self.down(functional.pad(features, (0, length % 2))), context)
        fine = rearrange(self.up(coarse), "batch (channels two) length -> batch channels (length two)", two=2)
        features = features + fine[..., :length]
        for block in self.after:
            features = block(features, context)
        return features


class UNet(nn.Module):
    """Three resolutions, of width / 4, width / 2 and width channels, with depth / 4 blocks a stage."""

    def __init__(self, horizon: int, action_size: int, tokens: int, width: int, depth: int) -> None:
        super().__init__()
        channels = [width // 4, width // 2, width]
        self.condition = perceptron(tokens * width, 2 * width, width)
        self.time = nn.Linear(horizon * TIME_FEATURES, width, bias=False)
        self.actions = nn.Linear(action_size + TIME_FEATURES, channels[0])
        self.places = nn.Parameter(0.02 * torch.randn(horizon, channels[0]))
        self.levels = Level(channels, width, blocks=max(1, depth // 4))
        self.head = Head(channels[0], action_size)

    def prepare(self, tokens: Tensor) -> Tensor:
        """tokens (batch, tokens, width) -> context (batch, width)."""
        return self.condition(tokens.flatten(1))

    def forward(self, x: Tensor, t: Tensor, context: Tensor) -> Tensor:
        """x (batch, horizon, action), t (batch or 1, horizon) -> (batch, horizon, action)."""
        time = time_features(t)
        context = functional.silu(context + self.time(time.flatten(1)))
        features = self.actions(torch.cat([x, time.expand(x.shape[0], -1, -1)], dim=-1)) + self.places
        return self.head(self.levels(features.mT, context).mT)
