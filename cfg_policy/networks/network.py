"""The whole network: an encoder and a null token per condition, and a backbone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cfg_policy.errors import CfgPolicyError
from cfg_policy.networks.classifier import Classifier
from cfg_policy.networks.parts import build_backbone, build_encoder
from cfg_policy.networks.pretrained import Pretrained
from cfg_policy.settings import PolicySettings
from cfg_policy.spec import Spec


class Network(nn.Module):
    """`examples` holds one batch of standardised values per input: they tell each encoder its shape."""

    def __init__(
        self,
        spec: Spec,
        action_size: int,
        settings: PolicySettings,
        examples: Sequence[Tensor],
        pretrained: Pretrained,
    ) -> None:
        super().__init__()
        self.encoders = nn.ModuleList()
        self.nulls = nn.ParameterList()
        for item, example in zip(spec.inputs, examples, strict=True):
            encoder = build_encoder(item, tuple(example.shape[1:]), settings, pretrained)
            with torch.no_grad():
                tokens = encoder.eval()(example)
            if tokens.ndim != 3 or tokens.shape[2] != settings.width:
                raise CfgPolicyError(
                    f"The encoder of '{item.name}' must give (batch, tokens, {settings.width}), "
                    f"not {tuple(tokens.shape)}."
                )
            self.encoders.append(encoder.train())
            self.nulls.append(nn.Parameter(0.02 * torch.randn(1, *tokens.shape[1:])))
        count = sum(null.shape[1] for null in self.nulls)
        self.backbone = build_backbone(spec.horizon, action_size, count, settings)
        self.classifier = None
        if settings.classifier is not None:
            classes = len(spec.input(settings.classifier).classes)
            self.classifier = Classifier(spec.horizon, action_size, count, settings.width, classes)

    def encode(self, values: Sequence[Tensor | None]) -> list[Tensor]:
        """Per input, (batch, frames, ...) -> (batch, tokens, width). None gives the null token."""
        return [
            null if value is None else encoder(value)
            for value, encoder, null in zip(values, self.encoders, self.nulls, strict=True)
        ]

    def drop(self, encoded: Sequence[Tensor], dropped: Tensor) -> Tensor:
        """Join the tokens, with nulls where `dropped` (..., batch, inputs) -> (..., batch, tokens, width)."""
        masks = dropped[..., None, None].unbind(-3)
        parts = zip(masks, self.nulls, encoded, strict=True)
        return torch.cat(
            [torch.where(mask, null.to(tokens.dtype), tokens) for mask, null, tokens in parts], dim=-2
        )

    def prepare(self, tokens: Tensor) -> Tensor:
        """The backbone's work on tokens (batch, tokens, width) that every step shares -> (batch, ...)."""
        return getattr(self.backbone, "prepare", lambda tokens: tokens)(tokens)
