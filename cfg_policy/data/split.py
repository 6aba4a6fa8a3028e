"""Holds out whole episodes. Copies of an episode stay on one side."""

from collections import Counter

import numpy as np

from cfg_policy.data.episodes import Demos
from cfg_policy.data.windows import Windows

FEWEST_TO_SPLIT = 3


def hold_out(demos: Demos, windows: Windows, share: float) -> np.ndarray:
    """Per episode, whether it is held out. Only the data decides, so runs with other seeds compare alike."""
    groups: dict[str, list[int]] = {}
    for place, episode in enumerate(demos):
        groups.setdefault(episode.digest, []).append(place)
    held = np.zeros(len(demos), dtype=bool)
    if not share or len(groups) < FEWEST_TO_SPLIT:
        return held
    conditions = {digest: _conditions(windows, places) for digest, places in groups.items()}
    examples = Counter(condition for some in conditions.values() for condition in some)
    wanted = min(max(1, round(share * len(groups))), len(groups) - 1)
    for digest in sorted(groups):  # a digest is as good as a random draw
        # The last episode with some label must be trained on, or the policy could never be told it.
        if wanted and all(examples[condition] > 1 for condition in conditions[digest]):
            held[groups[digest]] = True
            examples.subtract(conditions[digest])
            wanted -= 1
    return held


def _conditions(windows: Windows, episodes: list[int]) -> set[tuple[str, int]]:
    """The label values that these episodes have."""
    rows = np.concatenate([np.arange(windows.first[e], windows.last[e] + 1) for e in episodes])
    labels = [item.name for item in windows.spec.sensed() if item.kind == "label"]
    return {
        (name, value) for name in labels for block in windows.blocks(name, rows) for value in block.tolist()
    }
