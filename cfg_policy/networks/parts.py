"""Encoders and backbones by name. A policy file holds only the names, so loading one imports nothing."""

from collections.abc import Callable
from functools import partial

from torch import nn

from cfg_policy.errors import CfgPolicyError
from cfg_policy.networks.cameras import PretrainedCamera, SmallCamera
from cfg_policy.networks.encoders import LabelEncoder, VectorEncoder
from cfg_policy.networks.mlp import GatedMlp, Mlp
from cfg_policy.networks.pretrained import Pretrained
from cfg_policy.networks.transformer import Transformer
from cfg_policy.networks.unet import UNet
from cfg_policy.settings import PolicySettings
from cfg_policy.spec import Input

Builder = Callable[..., nn.Module]

OUR_BACKBONES: dict[str, Builder] = {
    "gated": GatedMlp,
    "mlp": Mlp,
    "unet": UNet,
    "transformer": Transformer,
}
_backbones: dict[str, Builder] = {}
_encoders: dict[str, Builder] = {}


def register_backbone(name: str, build: Builder) -> None:
    """Make `policy.backbone: name` mean `build(horizon=, action_size=, tokens=, width=, depth=)`.

    The module maps x (batch, horizon, action), t (batch or 1, horizon) and the condition tokens
    (batch, tokens, width) to a tensor like x. If it has a method `prepare`, that runs once per plan on the
    tokens, and the module gets its result in their place.
    """
    if name in OUR_BACKBONES:
        raise CfgPolicyError(f"'{name}' is a built-in backbone. Give yours another name.")
    _backbones[name] = build


def register_encoder(name: str, build: Builder) -> None:
    """Make `policy.encoders: {input: name}` mean `build(shape=, width=)`.

    The module maps one standardised input (batch, *shape) to tokens (batch, tokens, width).
    """
    _encoders[name] = build


def has_own_parts(settings: PolicySettings) -> bool:
    return settings.backbone in _backbones or any(name in _encoders for name in settings.encoders.values())


def build_backbone(horizon: int, action_size: int, tokens: int, settings: PolicySettings) -> nn.Module:
    known = OUR_BACKBONES | {"gated": partial(GatedMlp, objective=settings.objective)} | _backbones
    if settings.backbone not in known:
        raise CfgPolicyError(
            f"The backbone '{settings.backbone}' is not one of {list(known)}. For one of your own, "
            f"call cfg_policy.register_backbone('{settings.backbone}', ...) first, or pass --plugin MODULE."
        )
    return known[settings.backbone](
        horizon=horizon,
        action_size=action_size,
        tokens=tokens,
        width=settings.width,
        depth=settings.depth,
    )


def build_encoder(
    item: Input, shape: tuple[int, ...], settings: PolicySettings, pretrained: Pretrained
) -> nn.Module:
    """An encoder of values (batch, *shape), where the shape starts with the frames."""
    name, width = settings.encoders.get(item.name), settings.width
    if name is None:
        if item.is_camera:
            return SmallCamera(shape[-1], item.frames, width)
        if item.kind == "label":
            return LabelEncoder(len(item.classes), width)
        return VectorEncoder(item.frames * shape[-1], width)
    if name in _encoders:
        return _encoders[name](shape=shape, width=width)
    if not item.is_camera:
        raise CfgPolicyError(
            f"The encoder '{name}' of '{item.name}' is not registered. "
            f"Call cfg_policy.register_encoder('{name}', ...) first, or pass --plugin MODULE."
        )
    return PretrainedCamera(pretrained.model(name), item.frames, width, settings.finetune)
