"""Muon for hidden weights and AdamW for the rest, as one optimiser so that Lightning can drive it."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from cfg_policy.networks.cameras import PretrainedCamera
from cfg_policy.networks.layers import Head
from cfg_policy.settings import OptimizerSettings

MOMENTUM = 0.95
NARROWEST_HIDDEN, WIDEST_BLOCK = 64, 160
# Each is the a s + b s³ + c s⁵ that is closest to 1 on the singular values that the one before leaves, with
# some room for rounding. Together they take 0.003 ... 1 to within a quarter of 1.
QUINTICS = [(8.019, -21.738, 15.275), (3.914, -2.717, 0.489), (3.494, -2.515, 0.481), (2.523, -1.782, 0.396)]


@cache
def has_bf16(device_type: str) -> bool:
    """Whether the hardware multiplies bf16. Emulated, it is many times slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device_type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def orthogonalise(x: Tensor) -> Tensor:
    """(count, rows, columns) -> the same singular vectors with values near 1, by Newton-Schulz steps."""
    is_wide = x.shape[1] <= x.shape[2]
    for step, (a, b, c) in enumerate(QUINTICS):
        gram = x @ x.mT if is_wide else x.mT @ x
        if not step:
            largest = gram.norm(dim=(1, 2), keepdim=True) + 1e-17  # no squared singular value is above it
            x, gram = x * largest.rsqrt(), gram / largest
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, *((factor, x) if is_wide else (x, factor)), beta=a)
    return x


def in_blocks(matrices: Tensor) -> Tensor:
    """Large (count, rows, columns) as more matrices of fewer rows: they learn as well, for far less work."""
    _, rows, columns = matrices.shape
    fitting = (size for size in range(WIDEST_BLOCK, NARROWEST_HIDDEN - 1, -1) if rows % size == 0)
    return matrices.view(-1, next(fitting, rows) if min(rows, columns) > WIDEST_BLOCK else rows, columns)


class MuonAdamW(torch.optim.AdamW):
    """AdamW, except in groups marked `muon`.

    torch.optim.Muon takes no convolutions, and uses bf16 even on CPUs that have to emulate it.
    """

    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, **options)
        # Fused AdamW offers to unscale its own gradients. Muon's need that too, and clipping needs it first.
        self._step_supports_amp_scaling = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            alike = defaultdict(list)
            for weight in group["params"] if group.get("muon") else ():
                if weight.grad is not None:
                    alike[weight.shape].append(weight)
            for weights in alike.values():
                self._muon_step(weights, group["lr"], group["weight_decay"])
        super().step()
        return loss

    @torch.no_grad()
    def _muon_step(self, weights: list[Any], rate: float, decay: float) -> None:
        """Weights of one shape, as one batch: small matrices one at a time would leave the device idle."""
        for weight in weights:
            if not self.state[weight]:  # AdamW expects a step count in every state that it loads
                self.state[weight].update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
        momenta, gradients = [self.state[w]["momentum"] for w in weights], [w.grad for w in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MOMENTUM)
        first = weights[0]
        kind = torch.bfloat16 if has_bf16(first.device.type) else first.dtype
        stacked = first.new_empty((len(weights), *first.shape), dtype=kind)
        torch._foreach_copy_(stacked.unbind(), gradients)
        updates = orthogonalise(in_blocks(stacked.flatten(2)))
        # This size matches AdamW's typical update, so one learning rate serves both.
        size = 0.2 * math.sqrt(max(updates.shape[1:]))
        torch._foreach_mul_(weights, 1 - rate * decay)
        torch._foreach_add_(weights, updates.view_as(stacked).float().unbind(), alpha=-rate * size)
        for weight in weights:
            weight.grad = None  # so that AdamW passes over it


def build_optimizer(network: nn.Module, settings: OptimizerSettings) -> MuonAdamW:
    def inside(kind: type, part: str) -> set[Tensor]:
        owners = [module for module in network.modules() if isinstance(module, kind)]
        return {weight for owner in owners for weight in owner.get_submodule(part).parameters()}

    pretrained, outputs = inside(PretrainedCamera, "trunk"), inside(Head, "")
    layers = (module for module in network.modules() if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d))
    wide = {layer.weight for layer in layers if min(layer.weight.flatten(1).shape) >= NARROWEST_HIDDEN}
    hidden = wide - pretrained - outputs
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [w for w in trained if w not in hidden and w not in pretrained]},
        {"params": [w for w in trained if w in hidden], "muon": True, "weight_decay": settings.weight_decay},
        {"params": [w for w in trained if w in pretrained], "lr": settings.pretrained_rate},
    ]
    return MuonAdamW(groups, lr=settings.learning_rate, weight_decay=0.0, fused=True)


def rate_factor(step: int, steps: float, warmup: float) -> float:
    """A linear rise, then a cosine to zero. A run with no end in sight only rises."""
    rise = max(1.0, warmup * steps) if 0 < steps < math.inf else 100
    decay = (1 + math.cos(math.pi * min(step / steps, 1))) / 2 if steps > 0 else 1.0
    return min((step + 1) / rise, decay)
