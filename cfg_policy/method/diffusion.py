"""Denoising diffusion on a cosine schedule, sampled with DDIM or DDPM."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from cfg_policy.method.process import Field, Process

LEVELS = 1000
NOISIEST = 950  # sampling starts here or above: at the very top there is no signal to divide by


# signal(t) is the cosine of an angle that falls from 90 degrees to this one (Nichol and Dhariwal).
LAST_ANGLE = 0.008 / 1.008 * math.pi / 2
SWEEP = math.pi / 2 - LAST_ANGLE


def _power(t: float) -> float:
    """signal(t)², kept above zero."""
    return max((math.cos(LAST_ANGLE + (1 - t) * SWEEP) / math.cos(LAST_ANGLE)) ** 2, 1e-9)


class Diffusion(Process):
    """signal² + spread² = 1, and the network learns the noise. `stochastic` picks DDPM over DDIM."""

    def __init__(self, stochastic: bool = False) -> None:
        self.stochastic = stochastic

    def levels(self, t: Tensor) -> tuple[Tensor, Tensor]:
        signal = (torch.cos(LAST_ANGLE + (1 - t) * SWEEP) / math.cos(LAST_ANGLE)).clamp(0, 1)
        return signal, (1 - signal**2).sqrt()

    def predict(self, output: Tensor, x: Tensor, t: Tensor) -> Tensor:
        # In heavy noise the answer is nearly x, and sampling divides its error by the signal.
        # So x passes straight through, and the backbone gives only the remainder.
        signal, spread = self.levels(t[..., None])
        return spread * x + signal * output

    def loss(self, prediction: Tensor, data: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        # Unweighted, heavy noise would hardly count, though that is where the condition is learned.
        signal, _ = self.levels(t[..., None])
        return super().loss(prediction, data, noise, t) / signal.square().clamp(min=1e-3)

    def target(self, data: Tensor, noise: Tensor) -> Tensor:
        return noise

    def times(self, steps: int) -> list[float]:
        levels = [step * LEVELS // steps for step in reversed(range(steps))]
        offset = max(0, NOISIEST - levels[0])
        return [1 - (level + offset + 1) / LEVELS for level in levels]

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
