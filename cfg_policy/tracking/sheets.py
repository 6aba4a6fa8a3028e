"""Pictures of demonstrations, and of plans against them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from cfg_policy.data.episodes import column_of
from cfg_policy.data.inspection import Inspection
from cfg_policy.evaluation.offline_report import OfflineReport
from cfg_policy.networks.cameras import crop
from cfg_policy.spec import ACTION
from cfg_policy.tracking.plots import BLUE, GREY, ORANGE, plain, save

MOST_PANELS, PANELS_ACROSS, FRAMES_ACROSS, MOST_LINES = 48, 6, 8, 20


def plot_inspection(inspection: Inspection, share: float, path: Path) -> None:
    """Frames as the network sees them, then each column of the actions and vector sensors over time."""
    demos = inspection.demos
    episodes = demos.episodes[:: math.ceil(len(demos) / MOST_LINES)]
    tracks: list[tuple[str, list[np.ndarray]]] = []
    for key, about in inspection.findings.keys.items():
        is_wanted = key == ACTION or (key in demos.observation_keys and key not in inspection.choice.left_out)
        if is_wanted and "min" in about and len(about["shape"]) < 2:
            having = [e for e in episodes if key == ACTION or key in e.observations]
            values = [
                (e.actions if key == ACTION else column_of(e, key)[:]).reshape(len(e), -1) for e in having
            ]
            for column in range(min((v.shape[1] for v in values), default=0)):
                title = f"{key}\n{about['names'][column]}" if "names" in about else f"{key}[{column}]"
                tracks.append((title, [v[:, column] for v in values]))

    cameras, rows = inspection.frames, math.ceil(min(len(tracks), MOST_PANELS) / PANELS_ACROSS)
    heights = [1.7] * len(cameras) + [1.7 * rows + 0.4]
    figure = Figure(figsize=(14, sum(heights)), layout="constrained")
    *strips, below = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    for strip, (key, frames) in zip(strips, cameras.items(), strict=True):
        spread = np.linspace(0, len(frames) - 1, FRAMES_ACROSS).astype(int)
        _draw_frames(strip, key, frames[spread], [f"row {row}" for row in spread], share)
    for axes, (title, lines) in zip(_panels(below, min(len(tracks), MOST_PANELS)), tracks, strict=False):
        for line in lines:
            axes.plot(line, linewidth=0.8, alpha=0.7)
        axes.set_title(plain(title), fontsize=8)
    shown = f", {MOST_PANELS} of {len(tracks)} columns" if len(tracks) > MOST_PANELS else ""
    below.supxlabel(f"step ({len(episodes)} of {len(demos)} episodes{shown})", fontsize=9)
    save(figure, path)


def plot_frames(cameras: Mapping[str, tuple[np.ndarray, np.ndarray]], share: float, path: Path) -> None:
    """Per camera, a live frame (rows, columns, channels) beside frames from training."""
    figure = Figure(figsize=(14, 2 * len(cameras)), layout="constrained")
    strips = figure.subfigures(len(cameras), 1, squeeze=False)[:, 0]
    for strip, (name, (live, trained)) in zip(strips, cameras.items(), strict=True):
        _draw_frames(
            strip, name, np.concatenate([[live], trained]), ["LIVE"] + ["training"] * len(trained), share
        )
    save(figure, path)


def plot_offline(report: OfflineReport, path: Path) -> None:
    """Plans over the recorded commands of each drawn episode, and the error along the chunk."""
    labels, horizon = report.spec.action_labels[:MOST_PANELS], report.spec.horizon
    rows = math.ceil(len(labels) / PANELS_ACROSS)
    replayed = report.replayed[: max(1, 4 // rows)]
    heights = [1.8 * rows + 0.4] * len(replayed) + [2.4]
    figure = Figure(
        figsize=(max(7, 2.3 * min(len(labels), PANELS_ACROSS)), sum(heights)), layout="constrained"
    )
    *parts, below = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    for part, episode in zip(parts, replayed, strict=True):
        _, apart = np.unique(episode.steps // horizon, return_index=True)
        for column, (axes, label) in enumerate(zip(_panels(part, len(labels)), labels, strict=True)):
            axes.plot(episode.actions[:, column], color=GREY, linewidth=1.2)
            # One line with gaps draws much faster than a line per plan.
            steps = episode.steps[apart, None] + np.arange(horizon + 1)
            values = np.pad(episode.plans[apart, :, column], [(0, 0), (0, 1)], constant_values=np.nan)
            axes.plot(
                steps.ravel(),
                np.where(steps < len(episode.actions), values, np.nan).ravel(),
                color=BLUE,
                linewidth=1.2,
                marker="." * (horizon == 1),
            )
            axes.set_title(plain(label), fontsize=8)
        part.suptitle(f"{plain(episode.name)}: recorded (grey) and planned (blue), by step", fontsize=9)
    axes = below.subplots()
    for (name, errors), colour in zip(report.errors.items(), (BLUE, GREY, ORANGE), strict=True):
        axes.plot(100 * report.by_place(errors), ".-", color=colour, label=name)
    axes.set(xlabel="place in the chunk", ylabel="error (% of range)", ylim=(0, None))
    axes.legend(frameon=False)
    save(figure, path)


def _panels(figure: SubFigure, count: int) -> list[Axes]:
    across = min(count, PANELS_ACROSS)
    panels = [figure.add_subplot(math.ceil(count / across), across, place + 1) for place in range(count)]
    for axes in panels:
        axes.tick_params(labelsize=7)
        axes.locator_params(nbins=4)
        axes.yaxis.get_offset_text().set_fontsize(6)
    return panels


def _draw_frames(
    figure: SubFigure, name: str, frames: np.ndarray, titles: Sequence[str], share: float
) -> None:
    seen = crop(torch.from_numpy(frames)[None], share, at_random=False)[0].numpy()
    for axes, frame, title in zip(figure.subplots(1, len(seen), squeeze=False)[0], seen, titles, strict=True):
        axes.imshow(frame.squeeze(), vmin=seen.min(), vmax=seen.max(), interpolation="nearest")
        axes.set_title(title, fontsize=8)
        axes.set_axis_off()
    figure.suptitle(f"{plain(name)}, as the network sees it", fontsize=9)
