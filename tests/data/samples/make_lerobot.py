"""Writes lerobot_v30 beside this file with LeRobot 0.7, which needs an environment of its own."""

from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

picture = {"shape": (64, 64, 3), "names": ["height", "width", "channels"]}
joints = {"dtype": "float32", "shape": (2,), "names": ["hip", "knee"]}
features = {
    "action": joints,
    "observation.state": joints,
    "observation.images.inline": {"dtype": "image", **picture},
    "observation.images.filmed": {"dtype": "video", **picture},
}
dataset = LeRobotDataset.create(
    "local/sample", 10, features=features, root=Path(__file__).parent / "lerobot_v30"
)
for episode, task in enumerate(["open the drawer", "close the drawer", "open the drawer"]):
    for step in range(4):
        row = 4 * episode + step
        frame = np.full((64, 64, 3), 20 * row, np.uint8)
        values = [np.float32([row, -row]), np.float32([row + 0.5, 1]), frame, frame]
        dataset.add_frame(dict(zip(features, values, strict=True)) | {"task": task})
    dataset.save_episode()
dataset.finalize()
