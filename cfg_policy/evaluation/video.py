"""Films one episode into an mp4 that browsers play, a frame at a time."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np


class Video:
    def __init__(self, path: Path, frame_rate: float) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.file = av.open(path, "w")
        rate = Fraction(frame_rate).limit_denominator(1000)
        self.stream = self.file.add_stream("h264", rate=rate, options={"preset": "veryfast"})
        self.started = False

    def add(self, frame: np.ndarray) -> None:
        """frame (rows, columns, 3) of uint8."""
        if not self.started:  # H.264 needs even sides
            self.stream.height, self.stream.width = (side + side % 2 for side in frame.shape[:2])
            self.started = True
        picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")
        self.file.mux(self.stream.encode(picture))

    def close(self) -> None:
        if self.started:
            self.file.mux(self.stream.encode())
        self.file.close()
