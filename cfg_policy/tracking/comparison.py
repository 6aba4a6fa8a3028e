"""Sets runs side by side: what differs, how well each did, and whether that is more than chance."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from cfg_policy.evaluation.significance import CONFIDENCE, Estimate, difference_of, holm, mean_of
from cfg_policy.tracking.runs import StoredRun

CONDITIONS = ("env", "env_kwargs", "evaluation.max_steps")
MEASURES = {"success": "success", "score": "max_reward", "return": "return"}


@dataclass
class Group:
    """Runs with the same settings and episodes, and different training seeds."""

    runs: list[StoredRun]
    label: str = ""
    latency_ms: float | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def episodes(self) -> list[int]:
        return _episodes(self.runs[0])

    @property
    def conditions(self) -> dict[str, Any]:
        return {k: v for k, v in self.settings.items() if k in CONDITIONS or k.startswith("env_kwargs.")}

    def outcomes(self, measure: str) -> np.ndarray | None:
        """(runs, episodes), or None where it was not measured."""
        table = np.array(
            [[e[MEASURES[measure]] for e in r.result["per_episode"]] for r in self.runs if r.result], float
        )
        return table if table.size and not np.isnan(table).any() else None

    def estimate(self, measure: str) -> Estimate | None:
        return None if (table := self.outcomes(measure)) is None else mean_of(table, measure == "success")

    def mean(self, name: str) -> float | None:
        values = [getattr(run, name) for run in self.runs]
        return None if None in values else fmean(values)


def _episodes(run: StoredRun) -> list[int]:
    return [episode["seed"] for episode in run.result["per_episode"]] if run.result else []


def group_runs(runs: Sequence[StoredRun]) -> list[Group]:
    groups: list[Group] = []
    for run in runs:
        # The same training seed again is no new sample, and a file of results does not tell its seed.
        home = (
            group
            for group in groups
            if (group.settings, group.episodes) == (run.settings, _episodes(run))
            and run.seed is not None
            and run.seed not in [member.seed for member in group.runs]
        )
        if group := next(home, None):
            group.runs.append(run)
        else:
            groups.append(Group([run]))
    return groups


class Comparison:
    """Each group is tested against the first."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        self.groups = groups = group_runs(runs)
        keys = dict.fromkeys(key for group in groups for key in group.settings)
        self.differing = [key for key in keys if _differs(key, groups)]
        for number, group in enumerate(groups, 1):
            told = ", ".join(f"{key}={_short(group.settings.get(key))}" for key in self.differing)
            group.label = f"{number}: {told if 0 < len(told) <= 48 else group.runs[0].name}"
        self.notes: list[str] = []
        judged = [group for group in groups if group.episodes]
        first = "success" if all(group.outcomes("success") is not None for group in judged) else "return"
        self.measures = [first, "score"]
        self.differences: dict[tuple[str, str], Estimate] = {}
        others = [group for group in groups[1:] if self._is_comparable(group, groups[0])]
        for measure in self.measures:
            found = [_difference(group, groups[0], measure) for group in others]
            for group, estimate, p in zip(others, found, holm([e.p for e in found]), strict=True):
                self.differences[group.label, measure] = estimate._replace(p=p)
        if others and any(len(group.runs) == 1 for group in [groups[0], *others]):
            self.notes.append("With one training seed, a verdict is on that policy, and not on its settings.")

    def _is_comparable(self, group: Group, base: Group) -> bool:
        pair = f"{group.label.split(':')[0]} and 1"
        if min(len(group.episodes), len(base.episodes)) < 2:
            self.notes.append(f"{pair} are not tested: one has too few rollouts.")
            return False
        mine, theirs = group.conditions, base.conditions
        if not mine or not theirs:
            self.notes.append(f"{pair}: a file of results does not say in which environment it was made.")
        elif unlike := [key for key in {**mine, **theirs} if mine.get(key) != theirs.get(key)]:
            self.notes.append(
                f"{pair} were not evaluated alike, and are not tested: {', '.join(unlike)} differs."
            )
            return False
        if group.episodes != base.episodes:
            shared = len(_shared(group, base))
            test = f"paired on the {shared} that they share" if shared else "unpaired"
            self.notes.append(f"{pair} were not evaluated alike: their episodes differ. The test is {test}.")
        return True

    def verdict(self, group: Group, measure: str) -> str | None:
        if (estimate := self.differences.get((group.label, measure))) is None:
            return None
        if estimate.p > 1 - CONFIDENCE:
            return "no clear difference"
        return "better" if estimate.mean > 0 else "worse"

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for group in self.groups:
            row: dict[str, Any] = {"group": group.label, "runs": [run.name for run in group.runs]}
            row |= {"seeds": len(group.runs), "episodes": len(group.episodes)}
            row |= {key: _short(group.settings.get(key)) for key in self.differing}
            for measure in self.measures:
                if estimate := group.estimate(measure):
                    row |= {
                        measure: estimate.mean,
                        f"{measure}_low": estimate.low,
                        f"{measure}_high": estimate.high,
                    }
                if change := self.differences.get((group.label, measure)):
                    row |= {f"{measure}_change": change.mean, f"{measure}_p": change.p}
                    row[f"{measure}_verdict"] = self.verdict(group, measure)
            row |= {"offline_error": group.mean("offline_error"), "training_seconds": group.mean("seconds")}
            rows.append(row | {"latency_ms": group.latency_ms})
        return rows

    def __str__(self) -> str:
        groups = self.groups
        table = {"": [str(number) for number in range(1, len(groups) + 1)]}
        table |= {key: [_short(group.settings.get(key)) for group in groups] for key in self.differing}
        table["seeds x episodes"] = [f"{len(group.runs)} x {len(group.episodes)}" for group in groups]
        table |= {
            measure: [_shown(g.estimate(measure), measure) for g in groups] for measure in self.measures
        }
        for title, values, form in [
            ("offline error", [group.mean("offline_error") for group in groups], "{:.2%}"),
            ("training", [group.mean("seconds") for group in groups], "{:.0f} s"),
            ("plan", [group.latency_ms for group in groups], "{:.2f} ms"),
        ]:
            table[title] = ["-" if value is None else form.format(value) for value in values]
        table = {title: cells for title, cells in table.items() if set(cells) != {"-"}}
        rows = [[title, *cells] for title, cells in table.items()]
        widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
        lines = [f"{number}: {', '.join(run.name for run in g.runs)}" for number, g in enumerate(groups, 1)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""]
        for number, group in enumerate(groups, 1):
            for measure in self.measures:
                if change := self.differences.get((group.label, measure)):
                    verdict = f"{self.verdict(group, measure)} (p = {change.p:.2g})"
                    lines.append(f"{number} against 1, {measure}: {_shown(change, measure, '+')}, {verdict}")
        return "\n".join(lines + self.notes).rstrip()


def _differs(key: str, groups: Sequence[Group]) -> bool:
    """The settings of an improved run's source count only against those of other such sources."""
    having = [
        group for group in groups if "improve.rounds" in group.settings or not key.startswith("source.")
    ]
    return len({json.dumps(group.settings.get(key)) for group in having}) > 1


def _shared(group: Group, base: Group) -> list[int]:
    """The episodes to pair on: none, unless they are at least half of the smaller set."""
    shared = sorted(set(group.episodes) & set(base.episodes))
    return shared if 2 * len(shared) >= max(4, min(len(group.episodes), len(base.episodes))) else []


def _difference(group: Group, base: Group, measure: str) -> Estimate:
    shared, tables = _shared(group, base), []
    for one in (group, base):
        table, places = one.outcomes(measure), {seed: place for place, seed in enumerate(one.episodes)}
        assert table is not None
        tables.append(table[:, [places[seed] for seed in shared]] if shared else table)
    return difference_of(tables[0], tables[1], paired=bool(shared), is_rate=measure == "success")


def _shown(estimate: Estimate | None, measure: str, sign: str = "") -> str:
    form = sign + (".1%" if measure == "success" else ".3f")
    return (
        "-"
        if estimate is None
        else f"{estimate.mean:{form}} ({estimate.low:{form}} to {estimate.high:{form}})"
    )


def _short(value: Any) -> str:
    text = "-" if value is None else str(value)
    return text if len(text) <= 40 else f"{text[:18]}...{text[-19:]}"
