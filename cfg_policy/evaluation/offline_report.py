"""What a replay of recorded episodes showed."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cfg_policy.data.episodes import listed
from cfg_policy.evaluation.results import guidance_label
from cfg_policy.settings import Guidance
from cfg_policy.spec import Spec

LEAVES = 0.02  # of a column's range
IGNORED = 1.02  # an input whose shuffling grows the error no more than this does not matter to the policy


class Replayed(NamedTuple):
    name: str
    actions: np.ndarray  # (steps, action)
    steps: np.ndarray  # (plans,)
    plans: np.ndarray  # (plans, horizon, action)


@dataclass(repr=False)
class OfflineReport:
    """Errors are mean absolute ones (horizon, action) in the robot's units; NaN where no episode reaches."""

    spec: Spec
    guidance: Guidance
    replayed: list[Replayed]  # the first few, to be drawn
    names: list[str]  # of all that were replayed
    seen_in_training: list[str] | None  # among all that were given; None if the policy file does not say
    errors: dict[str, np.ndarray]  # of the policy and of each baseline
    shuffled: dict[str, np.ndarray | None]  # the policy's, with one input from other moments
    span: np.ndarray  # (action,): the demonstrated range of each column
    start_travel: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def held_out(self) -> bool | None:
        return None if self.seen_in_training is None else not set(self.names) & set(self.seen_in_training)

    def by_place(self, errors: np.ndarray) -> np.ndarray:
        """(horizon,): the mean over the columns that move, each as a share of its range."""
        moving = self.span > 0
        return (errors[:, moving] / self.span[moving]).mean(1) if moving.any() else errors.mean(1)

    def overall(self, errors: np.ndarray) -> float:
        return float(np.nanmean(self.by_place(errors)))

    @property
    def growth(self) -> dict[str, float | None]:
        """By what factor the error grows when each input is shuffled."""
        plain = self.overall(self.errors["policy"])
        return {
            name: None if e is None or not plain else self.overall(e) / plain
            for name, e in self.shuffled.items()
        }

    @property
    def leaves_start(self) -> dict[str, float]:
        return {name: float((travel > LEAVES).mean()) for name, travel in self.start_travel.items()}

    @property
    def warnings(self) -> list[str]:
        found = [
            f"The policy seems to ignore '{name}': shuffling it hardly changes the error."
            for name, growth in self.growth.items()
            if growth is not None and growth < IGNORED
        ]
        if self.overall(self.errors["policy"]) > self.overall(self.errors["hold still"]):
            found.append("Holding still is closer to the recording than the policy is.")
        if self.leaves_start["policy"] < 0.5:
            found.append("Most first plans stay at the starting pose. Try data.trim_idle.")
        return found

    def as_dict(self) -> dict[str, Any]:
        def plain(values: np.ndarray) -> list:
            return np.where(np.isnan(values), np.array(None), values).tolist()

        errors = {
            name.replace(" ", "_"): {
                "overall": self.overall(table),
                "per_joint": plain(np.nanmean(table, 0)),
                "per_place": plain(table),
            }
            for name, table in self.errors.items()
        }
        return {
            "guidance": self.guidance,
            "episodes": len(self.names),
            "replayed": self.names,
            "held_out": self.held_out,
            "seen_in_training": self.seen_in_training,
            "joints": self.spec.action_labels,
            "errors": errors,
            "shuffled_growth": self.growth,
            "leaves_start": self.leaves_start,
            "warnings": self.warnings,
        }

    def __str__(self) -> str:
        status = {
            True: "held out of training",
            False: "ALL SEEN IN TRAINING",
            None: "perhaps seen in training",
        }
        lines = [
            f"Replayed {listed(self.names)} ({status[self.held_out]}) "
            f"at guidance {guidance_label(self.guidance)}."
        ]
        if self.held_out and self.seen_in_training:
            lines.append(f"Seen in training, and skipped: {listed(self.seen_in_training)}.")
        width = max(22, *map(len, self.spec.action_labels))
        tables = list(self.errors.values())

        def row(title: str, cells: Any, form: str) -> str:
            return f"{title:{width}}" + "".join(f"{cell:>19{form}}" for cell in cells)

        lines.append(row("Mean absolute error", self.errors, ""))
        for column, label in enumerate(self.spec.action_labels):
            lines.append(row(label, (np.nanmean(table[:, column]) for table in tables), ".4g"))
        lines.append(row("All, of their range", map(self.overall, tables), ".2%"))
        reached = np.flatnonzero(~np.isnan(tables[0][:, 0]))
        for place in np.unique(reached[[0, len(reached) // 2, -1]]):
            lines.append(row(f"  at place {place}", (self.by_place(table)[place] for table in tables), ".2%"))
        growths = (f"{name} {'is constant' if g is None else f'x{g:.2f}'}" for name, g in self.growth.items())
        lines.append(f"Error with an input shuffled: {', '.join(growths)}")
        leaves = self.leaves_start
        lines.append(
            f"First plans that leave the starting pose: {leaves['policy']:.0%} "
            f"(recorded: {leaves['recorded']:.0%})"
        )
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])
