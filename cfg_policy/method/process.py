"""What flow and diffusion have in common: a path from noise at t = 0 to data at t = 1."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

# (x (batch, horizon, action), t) -> the velocity or the noise there, shaped like x
Field = Callable[[Tensor, float], Tensor]


class Process(ABC):
    """Along the path, x = signal(t) data + spread(t) noise."""

    @abstractmethod
    def levels(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """signal(t) and spread(t), shaped like t."""

    @abstractmethod
    def target(self, data: Tensor, noise: Tensor) -> Tensor:
        """What the network learns to predict."""

    @abstractmethod
    def times(self, steps: int) -> list[float]:
        """The times at which `sample` asks its field."""

    @abstractmethod
    def sample(self, field: Field, noise: Tensor, steps: int, low: Tensor, high: Tensor) -> Tensor:
        """noise (batch, draws, horizon, action) -> samples (batch, horizon, action) within the bounds."""

    @abstractmethod
    def score_weight(self, t: float) -> float:
        """How far the prediction moves when the score, the gradient of log p(x), moves by one."""

    def draws(self, steps: int) -> int:
        """How many noise tensors one sample consumes."""
        return 1

    def predict(self, output: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """The prediction, from the backbone's output at x (batch, horizon, action), t (batch, horizon)."""
        return output

    def loss(self, prediction: Tensor, data: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """The squared error, (batch, horizon, action)."""
        return (prediction - self.target(data, noise)).square()

    def corrupt(self, data: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """data, noise (batch, horizon, action), t (batch, horizon) -> x (batch, horizon, action)."""
        signal, spread = self.levels(t[..., None])
        return signal * data + spread * noise
