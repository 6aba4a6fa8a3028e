"""A residual MLP over the whole chunk, plain or gated."""

import torch
from torch import Tensor, nn

from cfg_policy.networks.layers import TIME_FEATURES, Gated, Head, Residual, time_features


class Mlp(nn.Module):
    block: type[nn.Module] = Residual

    def __init__(self, horizon: int, action_size: int, tokens: int, width: int, depth: int) -> None:
        super().__init__()
        self.condition = nn.Linear(tokens * width, width)
        self.actions = nn.Linear(horizon * action_size, width)
        self.time = nn.Linear(horizon * TIME_FEATURES, width, bias=False)
        self.blocks = nn.Sequential(*(self.block(width) for _ in range(depth)))
        self.head = Head(width, horizon * action_size)

    def prepare(self, tokens: Tensor) -> Tensor:
        """tokens (batch, tokens, width) -> context (batch, width)."""
        return self.condition(tokens.flatten(1))

    def forward(self, x: Tensor, t: Tensor, context: Tensor) -> Tensor:
        """x (batch, horizon, action), t (batch or 1, horizon) -> (batch, horizon, action)."""
        features = self.actions(x.flatten(1)) + self.time(time_features(t).flatten(1)) + context
        return self.head(self.blocks(features)).view_as(x)


class GatedMlp(Mlp):
    """The default backbone.

    Removing the noise from x takes a copy of it. A large chunk, as of two arms, does not fit through the
    width, and its plans would stay noisy. There x goes round the blocks, with gains that depend on the time.
    """

    block = Gated

    def __init__(
        self, horizon: int, action_size: int, tokens: int, width: int, depth: int, objective: str = "flow"
    ) -> None:
        super().__init__(horizon, action_size, tokens, width, depth)
        self.is_flow = objective == "flow"
        is_large = 2 * horizon * action_size > width
        self.gains = nn.Parameter(torch.zeros(TIME_FEATURES, 2)) if is_large else None

    def forward(self, x: Tensor, t: Tensor, context: Tensor) -> Tensor:
        output = super().forward(x, t, context)
        if self.gains is None:
            return output
        # A sum and not a matrix product, which autocast would round to bf16.
        scale, share = (time_features(t)[..., None] * self.gains).sum(-2).chunk(2, dim=-1)
        # The share that x has in the exact answer, where the blocks give the clean chunk.
        ideal = -1.0 if self.is_flow else torch.sin(torch.pi / 2 * t[..., None])
        return scale.exp() * (output + (share + ideal) * x)
