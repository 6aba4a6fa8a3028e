"""Guidance: predictions with different conditions dropped, mixed into one.

v = v(c) + sum over groups g of (s_g - 1) (v(c) - v(c without g))
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from cfg_policy.method.process import Field, Process

Dropped = frozenset[str]  # the conditions that a pass replaces by null tokens


def pass_weights(scales: Mapping[Dropped, float], absent: Dropped = frozenset()) -> dict[Dropped, float]:
    """The formula as one weight per pass. A pass of weight zero is left out, so it never runs."""
    weights = {absent: 1.0}
    for group, scale in scales.items():
        weights[absent] += scale - 1
        weights[absent | group] = weights.get(absent | group, 0.0) - (scale - 1)
    return {dropped: weight for dropped, weight in weights.items() if weight}


def guided(network: Field, weights: Tensor) -> Field:
    """Mix passes by `weights` (passes,), in one call: `network` gets (passes * batch, horizon, action)."""
    passes = len(weights)
    if passes == 1:
        return network

    def field(x: Tensor, t: float) -> Tensor:
        predictions = network(torch.cat([x] * passes), t).unflatten(0, (passes, -1))
        return (weights[:, None, None, None] * predictions).sum(0)

    return field


def classifier_guided(
    field: Field, log_likelihood: Callable[[Tensor, float], Tensor], scale: float, process: Process
) -> Field:
    """Add `scale` times the gradient of log p(c | x), which is (batch,), to the field's score."""

    def steered(x: Tensor, t: float) -> Tensor:
        # At t = 0 a flow's weight is infinite and the gradient zero; just after it, the product is finite.
        after = max(t, 1e-3)
        gradient = torch.func.grad(lambda x: log_likelihood(x, after).sum())(x)
        return field(x, t) + scale * process.score_weight(after) * gradient

    return steered
