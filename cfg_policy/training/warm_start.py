"""Starts a new policy from another's weights, for fine-tuning."""

import torch
from torch import nn

from cfg_policy.errors import CfgPolicyError
from cfg_policy.policy.policy import Policy
from cfg_policy.policy.scaling import Scaler

NETWORK = ("backbone", "width", "depth", "history", "horizon", "objective", "encoders", "classifier")


@torch.no_grad()
def warm_start(policy: Policy, source: Policy) -> None:
    """`policy` is scaled to its own data already. It may have further inputs, and further label values."""
    _check_fits(policy, source)
    _keep_scale(policy.actions, source.actions)
    for place, old in enumerate(source.spec.inputs):
        new = policy.spec.inputs[place]
        encoders = policy.network.encoders[place], source.network.encoders[place]
        scalers = policy.standardisers[place].scaler, source.standardisers[place].scaler
        if isinstance(scalers[0], Scaler) and isinstance(scalers[1], Scaler):
            _keep_scale(scalers[0], scalers[1])
        policy.network.nulls[place].copy_(source.network.nulls[place])
        if new.classes == old.classes:
            _copy(*encoders, f"the encoder of '{old.name}'")
        elif old.name not in source.settings.encoders:
            table, old_table = (encoder.get_parameter("table.weight") for encoder in encoders)
            for value in set(new.classes) & set(old.classes):
                table[new.classes.index(value)] = old_table[old.classes.index(value)]
    _copy(policy.network.backbone, source.network.backbone, "the backbone", may_grow=True)
    if policy.network.classifier and source.network.classifier:
        _copy(policy.network.classifier, source.network.classifier, "the classifier", may_grow=True)


def _check_fits(policy: Policy, source: Policy) -> None:
    def facts(one: Policy) -> dict[str, object]:
        spec, shared = one.spec, one.spec.inputs[: len(source.spec.inputs)]
        return {f"policy.{name}": getattr(one.settings, name) for name in NETWORK} | {
            "the inputs": [(item.name, item.kind, item.frames, item.rotations) for item in shared],
            "the number of action columns": spec.action_size,
            "the action space": (spec.anchors, spec.action_rotations),
        }

    for name, value in facts(source).items():
        if (now := facts(policy)[name]) != value:
            raise CfgPolicyError(f"Cannot start from that policy: {name} is {value} there, and {now} here.")
    named = [(policy.spec.action_names, source.spec.action_names)]
    pairs = zip(policy.spec.inputs, source.spec.inputs, strict=False)
    named += [(new.column_names, old.column_names) for new, old in pairs]
    for now, before in named:
        if now and before and now != before and set(now) == set(before):
            raise CfgPolicyError(f"Cannot start from that policy: its columns are {before}, and these {now}.")


def _keep_scale(new: Scaler, old: Scaler) -> None:
    """The weights expect the old scale. The range is the new data's, as is the scale of what was constant."""
    if new.mean.shape != old.mean.shape:
        raise CfgPolicyError(
            f"Cannot start from that policy: an input has {len(old.mean)} columns there, not {len(new.mean)}."
        )
    varied = old.std.isfinite()
    new.mean[varied], new.std[varied] = old.mean[varied], old.std[varied]


def _copy(new: nn.Module, old: nn.Module, what: str, may_grow: bool = False) -> None:
    """The weights on further tokens start at zero, so that they change nothing at first."""
    tensors = new.state_dict()
    for name, before in old.state_dict().items():
        now = tensors[name]
        if now.shape != before.shape and not (may_grow and all(map(int.__ge__, now.shape, before.shape))):
            raise CfgPolicyError(f"Cannot start from that policy: {what} has another shape, at '{name}'.")
        now.zero_()[tuple(map(slice, before.shape))] = before
