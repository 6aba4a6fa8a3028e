"""Hugging Face models: fetched once for training, then rebuilt from the policy file with no network."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cfg_policy.errors import CfgPolicyError, require


@dataclass
class Blueprint:
    """All that rebuilding a model needs, besides its weights."""

    config: dict[str, Any]
    tokenizer: str | None = None


class Pretrained:
    """Gives models by name: from `blueprints` if there are any, else from the hub, noting their own."""

    def __init__(self, blueprints: dict[str, Blueprint] | None = None) -> None:
        self.offline = blueprints is not None
        self.blueprints = blueprints or {}

    def model(self, name: str, text: bool = False) -> nn.Module:
        """The model, or the text or vision tower of one that has both."""
        if self.offline and name not in self.blueprints:
            raise CfgPolicyError(
                f"This policy has an encoder of its author's own, '{name}'. "
                f"Call cfg_policy.register_encoder('{name}', ...) before loading it, or pass --plugin MODULE."
            )
        return self._rebuild(name) if self.offline else self._fetch(name, text)

    def _rebuild(self, name: str) -> nn.Module:
        transformers = require("transformers")
        # Only these keys could make transformers run or fetch code that the file names.
        config = {
            key: value
            for key, value in self.blueprints[name].config.items()
            if not key.startswith("_") and "implementation" not in key and key != "auto_map"
        }
        return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config)).float()

    def _fetch(self, name: str, text: bool) -> nn.Module:
        transformers = require("transformers")
        source = str(Path(name).expanduser()) if name.startswith("~") else name
        try:
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            tower = getattr(config, "text_config" if text else "vision_config", config)
            model = transformers.AutoModel.from_pretrained(source, config=tower, dtype=torch.float32)
            if model.main_input_name != ("input_ids" if text else "pixel_values"):
                raise ValueError(f"it does not read {'text' if text else 'pictures'}")
            tokenizer = _portable(transformers.AutoTokenizer.from_pretrained(source), tower) if text else None
        except (OSError, ValueError, ImportError) as error:
            cause = str(error).strip().splitlines()[0]
            raise CfgPolicyError(
                f"'{name}' is neither a registered encoder nor a Hugging Face model that loads: {cause}"
            ) from error
        self.blueprints[name] = Blueprint(tower.to_dict(), tokenizer)
        return model


def _portable(tokenizer: Any, config: Any) -> str:
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.enable_truncation(min(tokenizer.model_max_length, config.max_position_embeddings))
    return backend.to_str()


class TextEncoder(nn.Module):
    """A frozen model that embeds each distinct string once."""

    REMEMBERED = 10_000

    def __init__(self, name: str, pretrained: Pretrained) -> None:
        super().__init__()
        self.model = pretrained.model(name, text=True).requires_grad_(False).eval()
        blueprint = pretrained.blueprints[name]
        self.tokenizer = require("tokenizers").Tokenizer.from_str(blueprint.tokenizer)
        self.size: int = blueprint.config["hidden_size"]
        self.is_clip = blueprint.config["model_type"].startswith("clip")
        self.known: dict[str, Tensor] = {}

    def train(self, mode: bool = True) -> "TextEncoder":
        return super().train(False)

    @torch.no_grad()
    def forward(self, text: str) -> Tensor:
        """-> (size,) on the CPU, with a mean square of 1."""
        if text not in self.known:
            if len(self.known) >= self.REMEMBERED:
                del self.known[next(iter(self.known))]
            ids = torch.tensor([self.tokenizer.encode(text).ids], device=next(self.parameters()).device)
            states = self.model(input_ids=ids).last_hidden_state[0].float()
            # CLIP gathers a sentence in its last token; sentence encoders are trained on the mean.
            pooled = states[-1] if self.is_clip else states.mean(0)
            self.known[text] = (pooled / pooled.square().mean().sqrt()).cpu()
        return self.known[text]
