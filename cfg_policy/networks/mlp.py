"""A residual MLP over the whole chunk. With gated blocks, it is the default backbone."""

from torch import Tensor, nn

from cfg_policy.networks.layers import TIME_FEATURES, Head, Residual, time_features


class Mlp(nn.Module):
    def __init__(
        self,
        horizon: int,
        action_size: int,
        tokens: int,
        width: int,
        depth: int,
        block: type[nn.Module] = Residual,
    ) -> None:
        super().__init__()
        self.condition = nn.Linear(tokens * width, width)
        self.actions = nn.Linear(horizon * action_size, width)
        self.time = nn.Linear(horizon * TIME_FEATURES, width, bias=False)
        self.blocks = nn.Sequential(*(block(width) for _ in range(depth)))
        self.head = Head(width, horizon * action_size)

    def prepare(self, tokens: Tensor) -> Tensor:
        """tokens (batch, tokens, width) -> context (batch, width)."""
        return self.condition(tokens.flatten(1))

    def forward(self, x: Tensor, t: Tensor, context: Tensor) -> Tensor:
        """x (batch, horizon, action), t (batch or 1, horizon) -> (batch, horizon, action)."""
        features = self.actions(x.flatten(1)) + self.time(time_features(t).flatten(1)) + context
        return self.head(self.blocks(features)).view_as(x)
