"""Labels each step as good or not, so that a policy can learn from all of them and be guided to the good."""

import numpy as np

from cfg_policy.data.episodes import REWARD, SUCCESS, Demos, Episode, column_of
from cfg_policy.data.windows import Windows
from cfg_policy.errors import CfgPolicyError
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import ADVANTAGE, RETURN


def good_steps(
    demos: Demos,
    windows: Windows,
    rows: np.ndarray,
    policy: Policy,
    batch_size: int,
    seed: int,
    device: str,
    is_tuning: bool,
) -> np.ndarray:
    """-> (steps,) of 0 and 1. The line between them is drawn on the training `rows`."""
    name = str(policy.settings.quality)
    rated = (e.has(name) or SUCCESS in e.labels or e.rewards is not None for e in demos)
    if is_tuning and not any(rated):  # new demonstrations for a policy that knows quality are good ones
        return np.ones(len(windows), dtype=np.int64)
    if name == RETURN:
        demos.require(REWARD)
    if name == ADVANTAGE and name not in [*demos.observation_keys, *demos.label_keys]:
        from cfg_policy.training.value import advantages

        scores = advantages(demos, windows, rows, policy, batch_size, seed, device)
    else:
        scores = np.concatenate([_scores(episode, name) for episode in demos])
    if not np.ptp(scores[rows]):
        raise CfgPolicyError(
            f"policy.quality, '{name}', is {scores[rows[0]]:g} throughout, so no step is better."
        )
    line = np.quantile(scores[rows], 1 - policy.settings.good_share, method="lower")
    return (scores >= line if line == scores[rows].max() else scores > line).astype(np.int64)


def _scores(episode: Episode, name: str) -> np.ndarray:
    if name == RETURN and name not in episode.labels:
        if episode.rewards is None:
            raise CfgPolicyError(f"policy.quality is '{name}', but {episode.name} has no rewards.")
        scores = np.full(len(episode), np.sum(episode.rewards))
    else:
        scores = column_of(episode, name)[:]
    if scores.dtype.kind not in "biuf" or scores.size != len(episode) or not np.isfinite(scores).all():
        raise CfgPolicyError(
            f"policy.quality, '{name}', must be one finite number a step or episode: see {episode.name}."
        )
    return scores.ravel().astype(float)
