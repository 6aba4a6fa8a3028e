"""Frames of video files, found by their number, since recorded timestamps drift."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

import av
import numpy as np

from cfg_policy.data.columns import BLOCK_BYTES, Source, reading
from cfg_policy.errors import CfgPolicyError


class VideoFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def _index(self) -> tuple[np.ndarray, float]:
        """Each frame's time in ticks, in the order shown, and a tick's seconds. It takes no decoding."""
        with reading(self.path), av.open(self.path) as file:
            stream = file.streams.video[0]
            packets = [(p.pts, p.is_discard) for p in file.demux(stream) if p.size and not p.is_corrupt]
            if len(packets) < max(1, stream.frames):
                raise CfgPolicyError(
                    f"{self.path} is truncated: it holds {len(packets)} of its {stream.frames} frames."
                )
            ticks = np.array([tick for tick, is_cut in packets if not is_cut], dtype=np.int64)
            return np.sort(ticks), float(stream.time_base or 1)

    @property
    def times(self) -> np.ndarray:
        ticks, seconds = self._index
        return ticks * seconds

    def frames(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """Rising frame numbers -> pictures (rows, columns, 3)."""
        wanted = self._index[0][numbers].tolist()
        with reading(self.path), av.open(self.path) as file:
            stream = file.streams.video[0]
            stream.thread_type = "AUTO"
            decoded = self._decode_from(file, wanted[0])
            converter, frame = av.video.reformatter.VideoReformatter(), None
            for number, tick in zip(numbers, wanted, strict=True):
                while frame is None or frame.pts != tick:
                    if (frame := next(decoded, None)) is None or frame.pts > tick or frame.is_corrupt:
                        raise CfgPolicyError(f"{self.path} is damaged: frame {number} does not decode.")
                yield converter.reformat(frame, format="rgb24").to_ndarray()

    def _decode_from(self, file: av.container.InputContainer, tick: int) -> Iterator[av.VideoFrame]:
        """From `tick` or before. A frame may need the keyframe before the one that a seek finds."""
        stream, ticks = file.streams.video[0], self._index[0]
        place, back = int(np.searchsorted(ticks, tick)), 0
        while True:
            file.seek(int(ticks[max(0, place - back)]), stream=stream)
            decoded = file.decode(stream)
            first = next(decoded, None)
            if back >= place or (first is not None and (first.pts or 0) <= tick):
                break
            back = 2 * back + 8
        yield from [first] if first is not None else []
        yield from decoded


class Clip(Source):
    """One episode's frames: those between two times of a file. `numbers` is each row's frame_index."""

    is_encoded = True

    def __init__(
        self, file: VideoFile, span: tuple[float, float], numbers: np.ndarray, rate: float | None
    ) -> None:
        self.file, self.span, self.numbers, self.rate = file, span, numbers, rate

    @cached_property
    def _frames(self) -> np.ndarray:
        """Each row's frame in the file."""
        times = self.file.times
        period = float(np.median(np.diff(times))) if len(times) > 1 else 1.0
        first, end = np.searchsorted(times, np.array(self.span) - period / 2)
        count, rows = end - first, len(self.numbers)
        # A camera that ran at a multiple of the data's rate has that many frames to a row.
        speed = 1 / (period * self.rate) if self.rate and count > 1.2 * rows + 1 else 1
        for numbers in (np.rint(self.numbers * speed).astype(int), np.arange(rows)):
            if numbers[0] >= 0 and numbers[-1] < count and (np.diff(numbers) > 0).all():
                return first + numbers
        raise CfgPolicyError(
            f"{self.file.path} is too short: it has {count} frames for an episode of {rows} steps. "
            "Copy it again, or exclude that episode."
        )

    def check(self) -> None:
        _ = self._frames

    def blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return stacked(self.file.frames(self._frames[rows]))

    def identity(self) -> tuple[object, Iterable[Path]]:
        return (self.span, self.numbers.tobytes(), self.rate), [self.file.path]


def stacked(pictures: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    for first in pictures:
        yield np.stack([first, *islice(pictures, BLOCK_BYTES // first.nbytes)])
