"""What rollouts showed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import NormalDist, fmean, stdev
from typing import Any

from cfg_policy.files import write_json
from cfg_policy.settings import Guidance

Z = NormalDist().inv_cdf(0.975)


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """The 95% interval of a rate."""
    centre = (successes + Z**2 / 2) / (trials + Z**2)
    radius = Z * math.sqrt(successes * (trials - successes) / trials + Z**2 / 4) / (trials + Z**2)
    return centre - radius if successes else 0.0, centre + radius if successes < trials else 1.0


def guidance_label(guidance: Guidance) -> str:
    if isinstance(guidance, dict):
        return ", ".join(f"{name} {scale:g}" for name, scale in guidance.items()) or "1"
    return f"{guidance:g}"


@dataclass
class Rollout:
    """One episode. It is a success if the environment said so at any step, and None if it never spoke."""

    seed: int
    success: bool | None = None
    total_reward: float = 0.0
    max_reward: float = -math.inf
    length: int = 0
    path: list[Any] = field(default_factory=list, repr=False)  # the traced columns, per step


@dataclass
class Result:
    guidance: Guidance
    per_episode: list[Rollout] = field(repr=False)
    videos: list[Path] = field(default_factory=list)

    @property
    def episodes(self) -> int:
        return len(self.per_episode)

    @property
    def successes(self) -> int | None:
        said = [episode.success for episode in self.per_episode if episode.success is not None]
        return sum(said) if said else None

    @property
    def success_rate(self) -> float | None:
        return None if self.successes is None else self.successes / self.episodes

    @property
    def success_interval(self) -> tuple[float, float] | None:
        return None if self.successes is None else wilson_interval(self.successes, self.episodes)

    @property
    def mean_return(self) -> float:
        return fmean(episode.total_reward for episode in self.per_episode)

    @property
    def mean_max_reward(self) -> float:
        return fmean(episode.max_reward for episode in self.per_episode)

    def as_dict(self) -> dict[str, Any]:
        summary = [
            "guidance",
            "episodes",
            "success_rate",
            "success_interval",
            "mean_return",
            "mean_max_reward",
        ]
        episodes = [
            {
                "seed": episode.seed,
                "success": episode.success,
                "return": episode.total_reward,
                "max_reward": episode.max_reward,
                "length": episode.length,
            }
            for episode in self.per_episode
        ]
        return {name: getattr(self, name) for name in summary} | {"per_episode": episodes}

    def __str__(self) -> str:
        success = "unknown"
        if self.success_interval:
            low, high = self.success_interval
            success = f"{self.success_rate:.1%} ({low:.1%} to {high:.1%})"
        best = f"{self.mean_max_reward:.3f}"
        if self.episodes > 1:
            spread = stdev(episode.max_reward for episode in self.per_episode)
            best += f" +/- {Z * spread / math.sqrt(self.episodes):.3f}"
        return (
            f"guidance {guidance_label(self.guidance)}: success {success}, best reward {best}, "
            f"return {self.mean_return:.2f}, {self.episodes} episodes"
        )


def best(results: Sequence[Result]) -> Result:
    """By success and then best reward or, without a success signal, by return. Ties go to less guidance."""
    judged = any(result.success_rate is not None for result in results)

    def merit(result: Result) -> tuple[float, ...]:
        scales = result.guidance.values() if isinstance(result.guidance, dict) else [result.guidance]
        score = (result.success_rate or 0.0, result.mean_max_reward) if judged else (result.mean_return,)
        return *score, -sum(abs(scale - 1) for scale in scales)

    return max(results, key=merit)


def write_results(path: Path, results: Sequence[Any]) -> None:
    """Of rollouts or of replays."""
    write_json(path, [result.as_dict() for result in results])
