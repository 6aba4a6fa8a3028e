"""Denoising diffusion on a cosine schedule, sampled with DDIM or DDPM."""

import math
from itertools import accumulate, pairwise
from operator import mul

import torch
from torch import Tensor

from cfg_policy.method.process import Field, Process

LEVELS = 1000


def _signal_powers() -> list[float]:
    """signal² at t = 0, 1 / LEVELS, ..., 1: Nichol and Dhariwal's alpha-bar, read from the noisy end."""
    curve = [math.cos((k / LEVELS + 0.008) / 1.008 * math.pi / 2) ** 2 for k in range(LEVELS + 1)]
    kept = [max(after / before, 0.001) for before, after in pairwise(curve)]
    return list(accumulate(kept, mul, initial=1.0))[::-1]


POWERS = _signal_powers()
_POWER_TABLE = torch.tensor(POWERS)


def _power(t: float) -> float:
    return POWERS[round(t * LEVELS)]


class Diffusion(Process):
    """signal² + spread² = 1, and the network learns the noise. `stochastic` picks DDPM over DDIM."""

    def __init__(self, stochastic: bool = False) -> None:
        self.stochastic = stochastic

    def levels(self, t: Tensor) -> tuple[Tensor, Tensor]:
        # Rounding down keeps a drawn t off the noiseless end, where there is nothing to predict.
        power = _POWER_TABLE.to(t.device)[(t * LEVELS + 1e-3).long().clamp(max=LEVELS - 1)]
        return power.sqrt(), (1 - power).sqrt()

    def target(self, data: Tensor, noise: Tensor) -> Tensor:
        return noise

    def times(self, steps: int) -> list[float]:
        # Spaced from the data end: at t = 0 there is no signal to divide by.
        return [1 - (step * LEVELS // steps + 1) / LEVELS for step in reversed(range(steps))]

    def draws(self, steps: int) -> int:
        return steps if self.stochastic else 1

    def sample(self, field: Field, noise: Tensor, steps: int, low: Tensor, high: Tensor) -> Tensor:
        x = noise[:, 0]
        for step, (t, next_t) in enumerate(pairwise([*self.times(steps), 1.0])):
            now, then = _power(t), _power(next_t)
            data = ((x - math.sqrt(1 - now) * field(x, t)) / math.sqrt(now)).clamp(low, high)
            old_noise = (x - math.sqrt(now) * data) / math.sqrt(1 - now)
            renewed = (1 - then) / (1 - now) * (1 - now / then) if self.stochastic else 0.0
            x = math.sqrt(then) * data + math.sqrt(1 - then - renewed) * old_noise
            if renewed:
                x = x + math.sqrt(renewed) * noise[:, step + 1]
        return x

    def score_weight(self, t: float) -> float:
        return -math.sqrt(1 - _power(t))
