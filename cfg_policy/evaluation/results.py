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


def wilson_interval(successes: float, trials: float) -> tuple[float, float]:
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
    ended: bool = False  # by the environment, and not by our cap on its length
    task: str | None = None  # as the environment's reset named it
    steps: list[tuple[dict[str, Any], Any, float]] = field(default_factory=list, repr=False)  # if kept
    path: list[Any] = field(default_factory=list, repr=False)  # the traced columns, per step


@dataclass
class Result:
    guidance: Guidance
    per_episode: list[Rollout] = field(repr=False)
    videos: list[Path] = field(default_factory=list)
    tried: dict[str, Any] = field(default_factory=dict)  # other control settings, in a selection

    @property
    def by_task(self) -> dict[str, "Result"]:
        tasks = dict.fromkeys(episode.task for episode in self.per_episode if episode.task is not None)
        return {
            task: Result(self.guidance, [e for e in self.per_episode if e.task == task]) for task in tasks
        }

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
        summary = ["episodes", "success_rate", "success_interval", "mean_return", "mean_max_reward"]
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
        tasks = {task: {name: getattr(part, name) for name in summary} for task, part in self.by_task.items()}
        whole = {name: getattr(self, name) for name in ["guidance", *summary]} | {"per_episode": episodes}
        return whole | {name: part for name, part in [("per_task", tasks), ("control", self.tried)] if part}

    def with_tasks(self) -> str:
        return "\n".join(
            [str(self), *(f"  {task}: {str(part).partition(': ')[2]}" for task, part in self.by_task.items())]
        )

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


def is_clearly_better(new: Result, old: Result) -> bool:
    """By more than one standard error, on the same episodes."""
    judged = new.successes is not None or old.successes is not None
    pairs = zip(new.per_episode, old.per_episode, strict=True)
    gains = [
        bool(a.success) - bool(b.success) if judged else a.total_reward - b.total_reward for a, b in pairs
    ]
    return len(gains) > 1 and fmean(gains) > stdev(gains) / math.sqrt(len(gains))


def best(results: Sequence[Result], prefer_plain: bool = True) -> Result:
    """By success and then best reward or, without a success signal, by return. Ties go to less guidance."""
    judged = any(result.success_rate is not None for result in results)

    def merit(result: Result) -> tuple[float, ...]:
        scales = result.guidance.values() if isinstance(result.guidance, dict) else [result.guidance]
        score = (result.success_rate or 0.0, result.mean_max_reward) if judged else (result.mean_return,)
        return *score, -sum(abs(scale - 1) for scale in scales) * prefer_plain

    return max(results, key=merit)


def write_results(path: Path, results: Sequence[Any]) -> None:
    """Of rollouts or of replays."""
    write_json(path, [result.as_dict() for result in results])
