"""One whole plan as a torch module. Every runtime runs this module, or a graph made from it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from cfg_policy.errors import CfgPolicyError
from cfg_policy.method.diffusion import Diffusion
from cfg_policy.method.flow import Flow
from cfg_policy.method.guidance import Dropped, classifier_guided, guided, pass_weights
from cfg_policy.method.process import Process
from cfg_policy.settings import ALL, ControlSettings, PolicySettings
from cfg_policy.spec import Spec, check_names

if TYPE_CHECKING:
    from cfg_policy.policy.policy import Policy

SAMPLERS: dict[str, dict[str, Process]] = {
    "flow": {"euler": Flow()},
    "diffusion": {"ddim": Diffusion(), "ddpm": Diffusion(stochastic=True)},
}


def process_for(objective: str, sampler: str | None = None) -> Process:
    samplers = SAMPLERS[objective]
    if sampler is not None and sampler not in samplers:
        raise CfgPolicyError(f"A {objective} policy samples with {' or '.join(samplers)}, not {sampler}.")
    return samplers[sampler or next(iter(samplers))]


def guidance_groups(control: ControlSettings, names: list[str]) -> dict[Dropped, float]:
    """A number, or the key 'all', is one group of all inputs. 'wrist+front' is a group of those."""
    if not isinstance(guidance := control.effective_guidance, dict):
        return {frozenset(names): guidance}
    groups = {}
    for key, scale in guidance.items():
        members = (
            [key] if key in names else names if key == ALL else [member.strip() for member in key.split("+")]
        )
        check_names("guidance", members, names)
        if set(members) <= set(control.absent) and scale != 1:
            raise CfgPolicyError(f"Cannot guide on '{key}': it is declared absent.")
        groups[frozenset(members)] = scale
    return groups


def check_was_dropped(dropped: Dropped, spec: Spec, settings: PolicySettings) -> None:
    if dropped == set(spec.names) and settings.dropout > 0:
        return
    if never := [item.name for item in spec.inputs if item.name in dropped and item.dropout == 0]:
        raise CfgPolicyError(
            f"Cannot guide on or do without {never}: never dropped in training, so no null token was "
            "learned. Train with policy.dropout and policy.input_dropout above zero."
        )


class Planner(nn.Module):
    """Encodes once, then samples with all passes in one batch.

    The guidance weights are an argument of `forward`, so one graph serves every scale with these passes.
    """

    dropped: Tensor

    def __init__(self, policy: "Policy", control: ControlSettings) -> None:
        super().__init__()
        spec, settings = policy.spec, policy.settings
        self.network, self.standardisers, self.actions = policy.network, policy.standardisers, policy.actions
        self.backbone: Callable[..., Tensor] = self.network.backbone.__call__  # the exporter stands in for it
        self.longest_prefix, self.trust = spec.prefix, control.trust
        self.process = process_for(settings.objective, control.sampler)
        self.steps, self.steering = control.steps, control.classifier_guidance
        self.noise_shape = (self.process.draws(self.steps), spec.horizon, self.actions.coordinates.size)

        check_names("absent", control.absent, spec.names)
        if needed := set(control.absent) & set(self.actions.anchor_inputs):
            raise CfgPolicyError(f"Cannot do without {sorted(needed)}: the actions are relative to it.")
        self.inputs = spec.sensed(control.absent)
        self.wanted = [item.name for item in spec.inputs if item.is_quality]
        self.names = spec.names
        hidden = frozenset(control.absent)
        if self.steering is not None:
            if settings.classifier is None or settings.classifier in hidden:
                raise CfgPolicyError(
                    "Classifier guidance needs a policy trained with policy.classifier, and that label."
                )
            self.label = settings.classifier
            hidden |= {self.label}

        start, end = control.guidance_interval
        self.guided_times = [t for t in self.process.times(self.steps) if start <= t <= end]
        mix = pass_weights(guidance_groups(control, spec.names) if self.guided_times else {}, hidden)
        if len(self.guided_times) < self.steps:  # the other steps take the plain pass, which goes first
            mix = {hidden: 0.0} | mix
        for dropped in mix:
            check_was_dropped(dropped, spec, settings)
        self.passes = list(mix)
        self.weights = np.array(list(mix.values()), dtype=np.float32)
        rows = [[name in dropped for name in spec.names] for dropped in mix]
        self.register_buffer("dropped", torch.tensor(rows, device=policy.device), persistent=False)
        # What, besides the weights of the network, makes two planners different graphs.
        self.signature = repr(
            (rows, sorted(control.absent), self.guided_times, self.steps, self.noise_shape, self.trust)
        )
        self.training = False

    def forward(
        self, weights: Tensor, noise: Tensor, prefix: Tensor, committed: Tensor, *values: Tensor
    ) -> Tensor:
        """-> actions (batch, horizon, action) in the robot's units.

        weights (passes,); noise (batch, *noise_shape); per present input, (batch, frames, *shape).
        The first `committed` (batch,) rows of `prefix` (batch, horizon, action) are kept, and continued.
        """
        batch, _, horizon, _ = noise.shape
        given = {item.name: value for item, value in zip(self.inputs, values, strict=True)}
        given |= {name: torch.ones_like(committed)[:, None] for name in self.wanted}
        encoded = self.network.encode(
            [
                standardise(given[name]) if name in given else None
                for name, standardise in zip(self.names, self.standardisers, strict=True)
            ]
        )
        tokens = self.network.drop(encoded, self.dropped[:, None].expand(-1, batch, -1))
        context = self.network.prepare(tokens.flatten(0, 1))

        anchor = self.actions.anchor(given)
        low, high = self.actions.bounds()
        places = torch.arange(horizon, device=noise.device)
        kept = places < committed[:, None]
        told = kept & (places < self.longest_prefix)
        clean, passes = self.actions.encode(prefix, anchor).clamp(low, high), len(weights)
        told, clean, start = (torch.cat([part] * passes) for part in (told, clean, noise[:, 0]))

        def continuing(x: Tensor, t: float) -> tuple[Tensor, Tensor]:
            """x and a time per action. In every pass, committed actions are further along than the rest."""
            times, rows = torch.full((1, horizon), t, device=noise.device), x.shape[0]
            if not self.longest_prefix:
                return x, times
            later = times + self.trust * (1 - t)
            known = self.process.corrupt(clean[:rows], start[:rows], later)
            return torch.where(told[:rows, :, None], known, x), torch.where(told[:rows], later, times)

        def predict(x: Tensor, t: float) -> Tensor:
            x, times = continuing(x, t)
            return self.process.predict(self.backbone(x, times, context[: x.shape[0]]), x, times)

        def log_likelihood(x: Tensor, t: float) -> Tensor:
            assert self.network.classifier is not None
            x, times = continuing(x, t)
            signal, _ = self.process.levels(times)
            return self.network.classifier(x, times, signal, tokens[0]).gather(1, given[self.label])[:, 0]

        mixed = guided(predict, weights)
        if self.steering:
            mixed = classifier_guided(mixed, log_likelihood, self.steering, self.process)

        def field(x: Tensor, t: float) -> Tensor:
            return mixed(x, t) if t in self.guided_times else predict(x, t)

        actions = self.actions.decode(self.process.sample(field, noise, self.steps, low, high), anchor)
        return torch.where(kept[..., None], prefix, actions)
