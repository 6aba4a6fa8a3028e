"""A 1-D U-Net along the chunk's time axis, modulated by the condition."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from cfg_policy.networks.layers import TIME_FEATURES, Head, perceptron, time_features


class Convolution(nn.Conv1d):
    """(batch, length, channels) -> the same. Along so short an axis, the usual kernels are slow."""

    def forward(self, features: Tensor) -> Tensor:
        (size,), length = self.kernel_size, features.shape[1]
        if self.stride != (1,):  # the windows lie side by side
            windows = functional.pad(features, (0, 0, 0, -length % size)).unflatten(1, (-1, size)).flatten(2)
        elif self.training:  # a large batch is quickest as one picture, with a column for each example
            picture = features.transpose(0, 1).contiguous()[None].permute(0, 3, 1, 2)
            picture = functional.conv2d(picture, self.weight[..., None], self.bias, padding=(size // 2, 0))
            return picture.permute(0, 3, 2, 1).squeeze(0)
        else:
            padded = functional.pad(features, (0, 0, size // 2, size // 2))
            windows = torch.cat([padded[:, start : start + length] for start in range(size)], dim=-1)
        return functional.linear(windows, self.weight.mT.flatten(1), self.bias)


class Upsampling(nn.Conv1d):
    """(batch, length, channels) -> (batch, 2 length, fewer): each place gives two."""

    def __init__(self, channels: int, fewer: int) -> None:
        super().__init__(channels, 2 * fewer, kernel_size=1)

    def forward(self, features: Tensor) -> Tensor:
        # Reordering the weights is far less work than reordering the features.
        weight, bias = (rearrange(w, "(fewer two) ... -> (two fewer) ...", two=2) for w in self.parameters())
        return functional.linear(features, weight.flatten(1), bias).unflatten(2, (2, -1)).flatten(1, 2)


class ChunkNorm(nn.LayerNorm):
    """Over all of (length, channels), with a gain and an offset per channel."""

    def forward(self, features: Tensor) -> Tensor:
        gain, offset = (part.expand(features.shape[1:]) for part in (self.weight, self.bias))
        return functional.layer_norm(features, features.shape[1:], gain, offset)


class Block(nn.Module):
    """Two convolutions, with the context scaling and shifting the features between them."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.first = nn.Sequential(ChunkNorm(channels), Convolution(channels, channels, kernel_size=3))
        self.modulation = nn.Linear(width, 2 * channels)
        self.second = nn.Sequential(nn.SiLU(), Convolution(channels, channels, kernel_size=3))

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        """features (batch, length, channels), context (batch, width) -> like features."""
        scale, shift = self.modulation(context)[:, None].chunk(2, dim=-1)
        return features + self.second(self.first(features) * (1 + scale) + shift)


class Level(nn.Module):
    """One resolution of the U, with the coarser ones inside it."""

    def __init__(self, channels: list[int], width: int, blocks: int) -> None:
        super().__init__()
        here, *coarser = channels
        self.before = nn.ModuleList(Block(here, width) for _ in range(blocks))
        self.inner = Level(coarser, width, blocks) if coarser else None
        if coarser:
            self.down = Convolution(here, coarser[0], kernel_size=2, stride=2)
            self.up = Upsampling(coarser[0], here)
            self.after = nn.ModuleList(Block(here, width) for _ in range(blocks))

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        """features (batch, length, channels), context (batch, width) -> like features."""
        for block in self.before:
            features = block(features, context)
        if self.inner is None:
            return features
        features = features + self.up(self.inner(self.down(features), context))[:, : features.shape[1]]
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
        features = self.actions(torch.cat([x, time.expand(x.shape[0], -1, -1)], dim=-1))
        features = features + self.places.to(features.dtype)
        return self.head(self.levels(features, context))
