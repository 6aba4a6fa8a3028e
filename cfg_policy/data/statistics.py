"""Fits a new policy's scaling to the training steps, and notes what they demonstrate."""

import numpy as np
import torch

from cfg_policy.data.columns import in_blocks
from cfg_policy.data.windows import Windows
from cfg_policy.policy.actions import difference
from cfg_policy.policy.policy import Policy
from cfg_policy.policy.scaling import Standardiser


def fit_statistics(policy: Policy, windows: Windows, rows: np.ndarray) -> None:
    spec = policy.spec
    for standardiser in policy.standardisers:
        assert isinstance(standardiser, Standardiser)
        item = standardiser.item
        if item.kind in ("vector", "depth"):
            standardiser.fit(map(torch.from_numpy, windows.blocks(item.name, rows)))
        if item.kind == "vector":
            ends = np.concatenate([(block.min(0), block.max(0)) for block in windows.blocks(item.name, rows)])
            policy.demonstrated.ranges[item.name] = ends.min(0).tolist(), ends.max(0).tolist()

    anchors = [spec.input(name) for name in policy.actions.anchor_inputs]
    chunks = (
        ({item.name: windows.history(item, part) for item in anchors}, windows.chunks(part))
        for part in in_blocks(rows, 16 * spec.horizon * spec.action_size)
    )
    policy.actions.fit_to(torch.from_numpy(windows.actions[rows]), chunks)
    following = rows[rows > windows.first[windows.episode[rows]]]
    changes = difference(windows.actions[following], windows.actions[following - 1], spec)
    policy.demonstrated.largest_step = np.abs(changes).max(0, initial=0).tolist()
