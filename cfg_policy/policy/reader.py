"""From raw values to the arrays that the network takes. Training and control both come through here."""

import math

import numpy as np
import torch
from torch.nn import functional

from cfg_policy.errors import CfgPolicyError
from cfg_policy.spec import Input, Selector

LARGEST = float(np.finfo(np.float32).max)


class NotFiniteError(CfgPolicyError):
    def __init__(self, name: str, row: int) -> None:
        super().__init__(f"'{name}' holds a NaN or an infinity, so no action can follow from it.")
        self.name, self.row = name, row


def check_finite(values: np.ndarray, name: str) -> None:
    """values (count, ...) must be finite, also as float32."""
    if values.dtype.kind == "f" and not float(np.abs(values).max(initial=0)) <= LARGEST:
        fine = np.abs(values, dtype=np.float64).reshape(len(values), -1).max(1) <= LARGEST
        raise NotFiniteError(name, int(fine.argmin()))


def picture_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """(rows, columns, channels), if `shape` can be a picture's, with channels last, first or left out."""
    if len(shape) == 2:
        return (*shape, 1)
    if len(shape) == 3 and shape[2] in (1, 3, 4):
        return shape
    return (*shape[1:], shape[0]) if len(shape) == 3 and shape[0] in (1, 3, 4) else None


class Reader:
    """Checks one input and converts it. The result never shares memory with the caller's array."""

    def __init__(self, item: Input, shares_key: bool = False) -> None:
        self.shares_key = shares_key  # with another input, so that the key must come whole
        self.item = item
        self.reads_strings = item.kind == "text" or any(isinstance(value, str) for value in item.classes)
        self.dtype = np.dtype(
            {"image": np.uint8, "label": np.int64, "text": object}.get(item.kind, np.float32)
        )
        self.columns = item.selector.columns(item.source_shape[0]) if item.selector.pieces else None

    def __call__(self, values: np.ndarray, place: Selector) -> np.ndarray:
        """(count, *raw shape), as found under `place.key` -> (count, *network shape)."""
        item = self.item
        if values.dtype.kind not in ("USOT" if self.reads_strings else "biuf"):
            needs = "strings" if self.reads_strings else "numbers"
            raise CfgPolicyError(f"'{item.name}' must hold {needs}, not values of type {values.dtype}.")
        if place.pieces and values.ndim == 2:
            values = values[:, place.columns(values.shape[1])]
        elif self.columns and place.key != item.name:
            if values.shape[1:] == item.source_shape:
                values = values[:, self.columns]
            elif self.shares_key and place.key in (item.selector.key, ""):
                raise CfgPolicyError(
                    f"A step of '{item.selector.key}' has shape {values.shape[1:]}, not {item.source_shape}."
                )
        return getattr(self, f"_{item.kind}")(values)

    def unread(self, values: np.ndarray) -> np.ndarray:
        """What was read -> raw values that, under the input's name, read as the same again."""
        if self.item.kind == "label":
            return np.array(self.item.classes)[values]
        return values.astype(np.int32) if self.item.kind == "depth" and self.item.integer else values

    def _wrong_shape(self, values: np.ndarray) -> CfgPolicyError:
        expected = (len(self.columns),) if self.columns else self.item.source_shape
        whole = f" (or {self.item.source_shape} before its columns are chosen)" if self.columns else ""
        return CfgPolicyError(
            f"One step of '{self.item.name}' has shape {values.shape[1:]}, "
            f"but the policy expects {expected}{whole}."
        )

    def _vector(self, values: np.ndarray) -> np.ndarray:
        item, shape = self.item, values.shape[1:]
        if math.prod(shape) != item.shape[0] or (len(shape) > 1 and shape != item.source_shape):
            raise self._wrong_shape(values)
        check_finite(values, item.name)
        return values.reshape(len(values), -1).astype(np.float32)

    def _single(self, values: np.ndarray) -> list:
        if values.size != len(values):
            raise self._wrong_shape(values)
        singles = [value.decode() if isinstance(value, bytes) else value for value in values.ravel().tolist()]
        if self.reads_strings and not all(isinstance(value, str) for value in singles):
            raise CfgPolicyError(f"'{self.item.name}' must hold strings.")
        return singles

    def _label(self, values: np.ndarray) -> np.ndarray:
        check_finite(values, self.item.name)
        labels, classes = self._single(values), self.item.classes
        if unknown := set(labels) - set(classes):
            what, kind = ("free wording", "text") if self.reads_strings else ("a quantity", "vector")
            raise CfgPolicyError(
                f"The label '{self.item.name}' is {min(unknown)!r}, but training saw only {list(classes)}. "
                f"If it is {what}, train with its kind set to {kind} in policy.kinds."
            )
        return np.searchsorted(classes, labels).astype(np.int64)

    def _text(self, values: np.ndarray) -> np.ndarray:
        return np.array(self._single(values), dtype=object)

    def _pictures(self, values: np.ndarray) -> np.ndarray:
        """-> (count, rows, columns, channels), at the recorded size or at the network's."""
        shape = picture_shape(values.shape[1:])
        if shape not in (picture_shape(self.item.source_shape), self.item.shape):
            raise self._wrong_shape(values)
        if values.ndim == 3:
            return values[..., None]
        return (values if values.shape[1:] == shape else np.moveaxis(values, 1, -1))[..., :3]

    def _resized(self, pictures: np.ndarray, mode: str) -> np.ndarray:
        if pictures.shape[1:] == self.item.shape:
            return pictures
        planes = torch.from_numpy(pictures).permute(0, 3, 1, 2)
        resized = functional.interpolate(planes, self.item.shape[:2], mode=mode, antialias=mode == "bilinear")
        return resized.permute(0, 2, 3, 1).contiguous().numpy()

    def _image(self, values: np.ndarray) -> np.ndarray:
        pictures = self._pictures(values)
        if pictures.dtype != np.uint8:
            check_finite(pictures, self.item.name)
            peaks = pictures.max(axis=(1, 2, 3), keepdims=True)
            darkest, brightest = pictures.min(), peaks.max()
            if darkest < -0.001 or brightest > 255.001:
                raise CfgPolicyError(
                    f"The pixels of '{self.item.name}' run from {darkest:g} to {brightest:g}. "
                    "Give them raw: from 0 to 255, or as floats from 0 to 1."
                )
            if pictures.dtype.kind == "f":
                pictures = np.rint(pictures * np.where(peaks <= 1.001, 255, 1).astype(np.float32))
        return self._resized(pictures.astype(np.uint8, order="C"), "bilinear")

    def _depth(self, values: np.ndarray) -> np.ndarray:
        if (values.dtype.kind != "f") != self.item.integer:
            recorded = "whole numbers" if self.item.integer else "floats"
            raise CfgPolicyError(
                f"The depth '{self.item.name}' was recorded as {recorded} and is now {values.dtype}, "
                "which suggests another unit. Give it as it was recorded."
            )
        pictures = self._pictures(values).astype(np.float32, order="C")
        seen = np.isfinite(pictures)
        if not (alive := seen.any(axis=(1, 2, 3))).all():
            raise NotFiniteError(self.item.name, int(alive.argmin()))
        pictures[~seen] = 0  # no return: float cameras say NaN or infinity where integer ones say 0
        return self._resized(pictures, "nearest-exact")  # averaging would invent surfaces at edges
