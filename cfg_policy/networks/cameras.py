"""Camera encoders, and the crop that goes before them."""

import inspect
from itertools import pairwise

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from cfg_policy.networks.layers import perceptron

KEYPOINTS = 32
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def crop(frames: Tensor, share: float, at_random: bool) -> Tensor:
    """(batch, frames, rows, columns, channels) -> `share` of each side. One example's frames move as one."""
    batch, _, rows, columns, _ = frames.shape
    height, width = round(rows * share), round(columns * share)
    if not at_random:
        top, left = (rows - height) // 2, (columns - width) // 2
        return frames[:, :, top : top + height, left : left + width]
    views = frames.unfold(2, height, 1).unfold(3, width, 1).movedim(4, -1)
    tops, lefts = (torch.randint(count, (batch,), device=frames.device) for count in views.shape[2:4])
    return views[torch.arange(batch, device=frames.device), :, tops, lefts]


class Keypoints(nn.Module):
    """Where each of some learned features is, by a softmax over the picture, and how much there is of it."""

    def __init__(self, channels: int, frames: int, width: int) -> None:
        super().__init__()
        self.frames = frames
        self.heat = nn.Conv2d(channels, KEYPOINTS, kernel_size=1)
        self.token = perceptron(frames * 3 * KEYPOINTS, width, width)

    def forward(self, maps: Tensor) -> Tensor:
        """(batch * frames, channels, rows, columns) -> (batch, 1, width)."""
        heat = self.heat(maps).float()
        rows, columns = heat.shape[2:]
        share = heat.flatten(2).softmax(-1).view_as(heat)
        y = (share.sum(3) * torch.linspace(-2, 2, rows, device=maps.device)).sum(-1)
        x = (share.sum(2) * torch.linspace(-2, 2, columns, device=maps.device)).sum(-1)
        points = torch.cat([x, y, heat.mean((2, 3))], dim=-1)
        return self.token(points.reshape(-1, self.frames * 3 * KEYPOINTS))[:, None]


class Patches(nn.Conv2d):
    """A convolution whose channels are those of all frames, which it reads as they lie in memory."""

    def __init__(self, channels: int, frames: int, features: int) -> None:
        super().__init__(frames * channels, features, kernel_size=4, stride=4, padding=1)

    def forward(self, frames: Tensor) -> Tensor:
        """(batch, frames, rows, columns, channels) -> (batch, features, rows / 4, columns / 4)."""
        channels = frames.shape[-1]
        kernel = rearrange(self.weight, "out (frames c) y x -> out frames y (x c)", c=channels)
        maps = functional.conv2d(frames.flatten(3), kernel, self.bias, (4, 4 * channels), (1, channels))
        return maps.contiguous(memory_format=torch.channels_last)


class SmallCamera(nn.Module):
    """Four convolutions and keypoints: quick enough to train on a CPU."""

    def __init__(self, channels: int, frames: int, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [Patches(channels, frames, 32), nn.ReLU(inplace=True)]
        for stride, (before, after) in zip((2, 1, 1), pairwise((32, 64, 64, 64)), strict=True):
            layers += [
                nn.Conv2d(before, after, kernel_size=3, stride=stride, padding=1),
                nn.ReLU(inplace=True),
            ]
        self.trunk = nn.Sequential(*layers)
        self.keypoints = Keypoints(64, 1, width)

    def forward(self, frames: Tensor) -> Tensor:
        """(batch, frames, rows, columns, channels), standardised -> (batch, 1, width)."""
        return self.keypoints(self.trunk(frames))


class PretrainedCamera(nn.Module):
    """Keypoints on the last feature map of a Hugging Face convolutional network or vision transformer."""

    mean: Tensor
    std: Tensor

    def __init__(self, trunk: nn.Module, frames: int, width: int, finetune: bool) -> None:
        super().__init__()
        config = vars(trunk)["config"]
        self.trunk = trunk.requires_grad_(finetune).eval()
        self.patch = getattr(config, "patch_size", 0)
        resizable = "interpolate_pos_encoding" in inspect.signature(trunk.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizable else {}
        channels = config.hidden_sizes[-1] if hasattr(config, "hidden_sizes") else config.hidden_size
        self.keypoints = Keypoints(channels, frames, width)
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN)[:, None, None])
        self.register_buffer("std", torch.tensor(IMAGENET_STD)[:, None, None])

    def train(self, mode: bool = True) -> "PretrainedCamera":
        super().train(mode)
        self.trunk.eval()  # batch statistics stay as pretrained, so that they fit the averaged weights too
        return self

    def forward(self, frames: Tensor) -> Tensor:
        """(batch, frames, rows, columns, channels), standardised -> (batch, 1, width)."""
        pictures = ((frames.flatten(0, 1).permute(0, 3, 1, 2) + 1) / 2 - self.mean) / self.std
        maps = self.trunk(pixel_values=pictures, **self.options).last_hidden_state
        if maps.ndim == 3:  # a transformer's patches, after its class and register tokens
            rows, columns = (size // self.patch for size in pictures.shape[2:])
            maps = rearrange(maps[:, -rows * columns :], "n (rows columns) c -> n c rows columns", rows=rows)
        return self.keypoints(functional.layer_norm(maps, maps.shape[1:]))
