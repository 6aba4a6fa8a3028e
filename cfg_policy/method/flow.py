"""Flow matching on straight paths, sampled with Euler steps."""

from torch import Tensor

from cfg_policy.method.process import Field, Process


class Flow(Process):
    """x = t data + (1 - t) noise, and the network learns the velocity, data - noise."""

    def levels(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return t, 1 - t

    def target(self, data: Tensor, noise: Tensor) -> Tensor:
        return data - noise

    def times(self, steps: int) -> list[float]:
        return [step / steps for step in range(steps)]

    def sample(self, field: Field, noise: Tensor, steps: int, low: Tensor, high: Tensor) -> Tensor:
        x = noise[:, 0]
        for t in self.times(steps):
            x = x + field(x, t) / steps
        return x.clamp(low, high)

    def score_weight(self, t: float) -> float:
        return (1 - t) / t
