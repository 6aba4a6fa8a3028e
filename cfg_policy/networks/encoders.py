"""Encoders of vectors and labels. Each maps (batch, frames, *shape) to tokens (batch, tokens, width)."""

from torch import Tensor, nn

from cfg_policy.networks.layers import perceptron


class VectorEncoder(nn.Module):
    """One token from the whole history. Text comes here too, as its frozen embedding."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.layers = perceptron(size, width, width)

    def forward(self, values: Tensor) -> Tensor:
        """(batch, frames, size) -> (batch, 1, width)."""
        return self.layers(values.flatten(1))[:, None]


class LabelEncoder(nn.Module):
    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(classes, width)

    def forward(self, indices: Tensor) -> Tensor:
        """(batch, 1) -> (batch, 1, width)."""
        return self.table(indices)
