"""`cfg-policy compare`: reads runs, times their policies, and draws and logs the comparison."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from cfg_policy.errors import CfgPolicyError
from cfg_policy.evaluation.results import guidance_label
from cfg_policy.files import PathLike
from cfg_policy.log import log
from cfg_policy.settings import WandbSettings
from cfg_policy.tracking.comparison import Comparison, Group
from cfg_policy.tracking.plots import plain, save
from cfg_policy.tracking.runs import read_runs

Lines = dict[str, dict[Any, float]]  # by group, y by x


def compare(
    runs: Sequence[PathLike],
    out: PathLike | None = None,
    latency: bool = True,
    wandb: WandbSettings | None = None,
) -> Comparison:
    """Runs are folders, files of `eval --json`, or entity/project/id. With `wandb`, it is logged there."""
    if not runs:
        raise CfgPolicyError("Give at least one run to compare.")
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison([run for name in runs for run in read_runs(str(name), Path(scratch))])
        if latency:
            _time_plans(comparison.groups)
    measure = "success_rate" if comparison.measures[0] == "success" else "mean_return"
    losses = {group.label: _curve(group, "train/loss") for group in comparison.groups}
    sweeps = {group.label: _sweep(group, measure) for group in comparison.groups}
    if out is not None:
        _draw(comparison, losses, sweeps, Path(out).expanduser())
    if wandb is not None:
        from cfg_policy.tracking.tracker import Tracker

        with Tracker(Path.cwd(), wandb, "compare", {"runs": [str(run) for run in runs]}) as tracker:
            tracker.log_table(
                "compare/table", [row | {"runs": ", ".join(row["runs"])} for row in comparison.rows()]
            )
            for name, x, y, lines in [
                ("loss", "step", "loss", losses),
                ("guidance", "scale", measure, sweeps),
            ]:
                rows = [
                    {"group": label, x: _number(at), y: v}
                    for label, line in lines.items()
                    for at, v in line.items()
                ]
                if rows:
                    tracker.log_lines(f"compare/{name}", rows)
            if out is not None:
                tracker.log_picture("compare/picture", Path(out).expanduser())
    return comparison


def _time_plans(groups: Sequence[Group]) -> None:
    """Here and now, taking turns, since the runs may come from different machines."""
    if not any(group.runs[0].policy for group in groups):
        return
    from cfg_policy.evaluation.latency import median_times, planning

    calls: dict[str, Any] = {}
    for group in groups:
        try:
            calls |= {group.label: planning(group.runs[0].policy)} if group.runs[0].policy else {}
        except CfgPolicyError as error:
            log.warning(f"Warning: {group.runs[0].name} is not timed. {error}")
    times = median_times(calls)
    for group in groups:
        group.latency_ms = times.get(group.label)


def _means(points: list[tuple[Any, float]]) -> dict[Any, float]:
    values: dict[Any, list[float]] = {}
    for x, y in points:
        values.setdefault(x, []).append(y)
    return {x: fmean(ys) for x, ys in values.items()}


def _curve(group: Group, name: str) -> dict[Any, float]:
    return _means([(row["step"], row[name]) for run in group.runs for row in run.metrics if name in row])


def _sweep(group: Group, measure: str) -> dict[Any, float]:
    results = [result for run in group.runs for result in run.sweep or [run.result or {}] if result]
    return _means([(guidance_label(r["guidance"]), r[measure]) for r in results if r[measure] is not None])


def _number(x: Any) -> float:
    """A step, or the last scale in a guidance's label."""
    return float(str(x).split()[-1])


def _draw(comparison: Comparison, losses: Lines, sweeps: Lines, path: Path) -> None:
    groups, measure = comparison.groups, comparison.measures[0]
    figure = Figure(figsize=(13, 3.8 + 0.22 * ((len(groups) + 2) // 3)), layout="constrained")
    learning, guided, final = figure.subplots(1, 3)
    unit, title = (100, "success (%)") if measure == "success" else (1, "mean return")
    scales = sorted({scale for line in sweeps.values() for scale in line}, key=_number)
    for place, group in enumerate(groups):
        colour, loss, sweep = f"C{place % 10}", losses[group.label], sweeps[group.label]
        learning.plot(
            list(loss),
            list(loss.values()),
            "-" if len(loss) > 1 else ".",
            color=colour,
            label=plain(group.label),
        )
        held_out = _curve(group, "validation/loss")
        learning.plot(list(held_out), list(held_out.values()), "--", color=colour)
        tried = [scale for scale in scales if scale in sweep]
        guided.plot([scales.index(s) for s in tried], [unit * sweep[s] for s in tried], "o-", color=colour)
        if estimate := group.estimate(measure):
            final.plot(place + 1, unit * estimate.mean, "o", color=colour)
            final.vlines(place + 1, unit * estimate.low, unit * estimate.high, color=colour)
    dashed = " (dashed: held out)" * any(_curve(group, "validation/loss") for group in groups)
    learning.set(
        xlabel="step",
        ylabel="loss",
        title=f"Learning{dashed}",
        yscale="log" if any(losses.values()) else "linear",
    )
    guided.set(xlabel="guidance", ylabel=title, title="Against guidance, on the selection seeds")
    guided.set_xticks(range(len(scales)), [plain(scale).replace(", ", "\n") for scale in scales])
    final.set(
        xlabel="group", ylabel=title, title="Reported, with 95% intervals", xlim=(0.5, len(groups) + 0.5)
    )
    final.set_xticks(range(1, len(groups) + 1))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    save(figure, path)
