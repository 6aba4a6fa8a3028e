"""A classifier of noisy actions: the baseline that classifier-free guidance replaced."""

from torch import Tensor, nn

from cfg_policy.networks.layers import TIME_FEATURES, Head, Residual, time_features


class Classifier(nn.Module):
    def __init__(self, horizon: int, action_size: int, tokens: int, width: int, classes: int) -> None:
        super().__init__()
        self.condition = nn.Linear(tokens * width, width)
        self.actions = nn.Linear(horizon * action_size, width)
        self.time = nn.Linear(horizon * TIME_FEATURES, width, bias=False)
        self.layers = nn.Sequential(Residual(width), Residual(width), Head(width, classes))

    def forward(self, x: Tensor, t: Tensor, signal: Tensor, tokens: Tensor) -> Tensor:
        """log p(label | x, t, the other conditions), as (batch, classes).

        x (batch, horizon, action), t and signal (batch or 1, horizon), tokens (batch, tokens, width).
        """
        # Weighting x by its signal makes the gradient vanish in pure noise, as the true one does.
        actions = self.actions((signal[..., None] * x).flatten(1))
        features = actions + self.time(time_features(t).flatten(1)) + self.condition(tokens.flatten(1))
        return self.layers(features).log_softmax(-1)
