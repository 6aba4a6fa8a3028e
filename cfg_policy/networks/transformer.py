"""A transformer with one token per action, which reads the condition tokens by cross-attention."""

import torch
from einops import rearrange
from torch import Tensor, nn

from cfg_policy.networks.layers import TIME_FEATURES, Head, Residual, time_features

HEAD_SIZE = 32


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def forward(self, readers: Tensor, memory: Tensor) -> Tensor:
        """readers (batch, n, width), memory (batch, m, 2 width) from `key_value` -> (batch, n, width)."""
        query, key, value = (
            rearrange(part, "batch n (heads size) -> batch heads n size", size=HEAD_SIZE)
            for part in (self.query(readers), *memory.chunk(2, dim=-1))
        )
        # For so few tokens, plain products train faster on a CPU than the fused kernel does.
        read = (query @ key.mT / HEAD_SIZE**0.5).softmax(-1) @ value
        return self.output(rearrange(read, "batch heads n size -> batch n (heads size)"))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.own_norm, self.cross_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.own, self.cross = Attention(width), Attention(width)
        self.feed = Residual(width)

    def forward(self, features: Tensor, memory: Tensor) -> Tensor:
        """features (batch, horizon, width), memory (batch, tokens, 2 width) -> like features."""
        features = features + self.cross(self.cross_norm(features), memory)
        normed = self.own_norm(features)
        return self.feed(features + self.own(normed, self.own.key_value(normed)))


class Transformer(nn.Module):
    def __init__(self, horizon: int, action_size: int, tokens: int, width: int, depth: int) -> None:
        super().__init__()
        self.condition = Residual(width)
        self.token_places = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.actions = nn.Linear(action_size, width)
        self.time = nn.Linear(TIME_FEATURES, width, bias=False)
        self.places = nn.Parameter(0.2 * torch.randn(horizon, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = Head(width, action_size)

    def prepare(self, tokens: Tensor) -> Tensor:
        """tokens (batch, tokens, width) -> each block's keys and values (batch, depth, tokens, 2 width)."""
        tokens = self.condition(tokens + self.token_places)
        attentions = (block.get_submodule("cross.key_value") for block in self.blocks)
        return torch.stack([key_value(tokens) for key_value in attentions], dim=1)

    def forward(self, x: Tensor, t: Tensor, context: Tensor) -> Tensor:
        """x (batch, horizon, action), t (batch or 1, horizon) -> (batch, horizon, action)."""
        features = self.actions(x) + (self.time(time_features(t)) + self.places)
        for block, memory in zip(self.blocks, context.unbind(1), strict=True):
            features = block(features, memory)
        return self.head(features)
