"""Pictures of what guidance does."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cfg_policy.evaluation.results import Result, guidance_label
from cfg_policy.files import atomic

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#555555"
COLOURS = {True: BLUE, False: ORANGE, None: GREY}  # by an episode's success


def plain(text: str) -> str:
    return text.replace("$", r"\$")  # a user's name for something is not a formula


def save(figure: Figure, path: Path) -> None:
    with atomic(path) as draft:
        figure.savefig(draft, dpi=100)


def _label(result: Result) -> str:
    return plain(guidance_label(result.guidance))


def plot_sweep(sweep: Sequence[Result], chosen: Result, path: Path) -> None:
    figure = Figure(figsize=(max(5, 1.1 * len(sweep)), 3.2), layout="constrained")
    axes = figure.subplots()
    for place, result in enumerate(sweep):
        value = result.mean_return if result.success_rate is None else 100 * result.success_rate
        colour = COLOURS[True if result is chosen else None]
        axes.plot(place, value, "o", color=colour)
        if result.success_interval:
            axes.vlines(place, *(100 * np.array(result.success_interval)), color=colour)
    axes.set_xticks(range(len(sweep)), [_label(r) + "\n(chosen)" * (r is chosen) for r in sweep])
    axes.set_xlabel("guidance")
    axes.set_ylabel("mean return" if chosen.success_rate is None else "success (%), 95% interval")
    axes.set_title(f"{chosen.episodes} selection episodes each")
    axes.margins(x=0.15)
    save(figure, path)


def plot_paths(
    bundles: Sequence[Result],
    backdrop: np.ndarray | None,
    extent: tuple[float, float, float, float] | None,
    path: Path,
) -> None:
    """One panel per guidance value, each with several paths from the same start."""
    figure = Figure(figsize=(2.8 * len(bundles), 3.8), layout="constrained")
    panels = figure.subplots(1, len(bundles), sharex=True, sharey=True, squeeze=False)[0]
    for axes, result in zip(panels, bundles, strict=True):
        if backdrop is not None:
            axes.imshow(backdrop, extent=extent)
        for episode in result.per_episode:
            axes.plot(*np.transpose(episode.path), color=COLOURS[episode.success], linewidth=1, alpha=0.6)
        tally = "" if result.successes is None else f"\n{result.successes} of {result.episodes} succeed"
        axes.set_title(f"guidance {_label(result)}{tally}", fontsize=10)
        axes.set_aspect("equal")
    if bundles[0].successes is not None:
        lines = [Line2D([], [], color=COLOURS[success]) for success in (True, False)]
        figure.legend(lines, ["success", "failure"], loc="outside lower center", ncols=2, frameon=False)
    save(figure, path)
