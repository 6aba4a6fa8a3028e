"""What is in the demonstrations, and what looks wrong. `inspect` prints it all, and `train` the warnings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cfg_policy.data.columns import in_blocks
from cfg_policy.data.episodes import Demos, Episode, column_of, listed
from cfg_policy.data.motion import pauses, tolerances
from cfg_policy.spec import ACTION

PAUSE_SECONDS, FROZEN_SECONDS = 2.0, 1.0
UNKNOWN_PERIOD = 0.05  # seconds, where the data states no rate
BLACK = 12  # no pixel of a covered or dead camera is brighter
CODEC_FLICKER = 2  # how much a lossy codec may change a pixel of a repeated frame
WIDEST_TRACKED = 256


@dataclass
class Findings:
    keys: dict[str, dict[str, Any]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def examine(demos: Demos, keys: Iterable[str], frames: Mapping[str, np.ndarray]) -> Findings:
    """Of the actions and `keys`. `frames` has the prepared cameras, for the episodes that have each."""
    found = Findings()
    tracks = [[episode.actions] for episode in demos]
    _examine_numbers(found, demos, ACTION, [(e, [e.actions]) for e in demos])
    for key in keys:
        having = [e for e in demos if e.has(key)]
        if lacking := [e.name for e in demos if not e.has(key)]:
            found.warnings.append(f"'{key}' is missing from {listed(lacking)}.")
        first = column_of(having[0], key)
        found.keys[key] = {"shape": list(first.shape[1:]), "dtype": str(first.dtype)}
        if key in frames:
            _examine_camera(found, demos, key, having, frames[key])
        elif first.dtype.kind in "biuf" and all(first.shape):
            _examine_numbers(found, demos, key, [(e, column_of(e, key).blocks()) for e in having])
            is_reading = first.ndim == 2 and first.dtype.kind == "f" and first.shape[1] <= WIDEST_TRACKED
            if is_reading and not lacking:
                for track, episode in zip(tracks, demos, strict=True):
                    track.append(column_of(episode, key)[:].reshape(len(episode), -1))
        elif any(isinstance(value, str) for value in first[:1].flat):
            texts = sorted({str(text) for episode in having for text in column_of(episode, key)[:].flat})
            found.keys[key] |= {"dtype": "text", "values": texts}
    _find_pauses(found, demos, [np.concatenate(track, axis=1) for track in tracks])
    _find_time_gaps(found, demos)
    digests = [episode.digest for episode in demos]
    if copies := len(digests) - len(set(digests)):
        found.warnings.append(f"{copies} of the episodes repeat another's actions exactly.")
    return found


def _examine_numbers(
    found: Findings, demos: Demos, key: str, episodes: Sequence[tuple[Episode, Iterable[np.ndarray]]]
) -> None:
    first, lows, highs, broken, misshapen = None, [], [], [], []
    for episode, blocks in episodes:
        step = 0
        for block in blocks:
            first = block if first is None else first
            if block.shape[1:] != first.shape[1:]:
                misshapen.append(episode.name)
                break
            rows = block.reshape(len(block), -1).astype(float)
            finite = np.isfinite(rows)
            if not finite.all():
                broken.append(f"{episode.name}, step {step + finite.all(1).argmin()}")
            lows.append(rows.min(0, where=finite, initial=np.inf))
            highs.append(rows.max(0, where=finite, initial=-np.inf))
            lows, highs, step = [np.min(lows, 0)], [np.max(highs, 0)], step + len(rows)
    assert first is not None
    (low,), (high,) = lows, highs
    ends = {"min": low, "max": high}
    if len(low) > WIDEST_TRACKED:
        ends = {"min": low.min(keepdims=True), "max": high.max(keepdims=True)}
    found.keys[key] = {"shape": list(first.shape[1:]), "dtype": str(first.dtype)}
    found.keys[key] |= {
        name: [v if np.isfinite(v) else None for v in end.tolist()] for name, end in ends.items()
    }
    if names := demos.names_of(key, len(low)):
        found.keys[key]["names"] = list(names)
    if misshapen:
        found.warnings.append(f"'{key}' has another shape than {first.shape[1:]} in {listed(misshapen)}.")
    if broken:
        found.warnings.append(f"'{key}' holds a NaN or an infinity in {listed(broken)}.")
    constant = [names[c] if names else c for c in np.flatnonzero(low == high).tolist()]
    if constant and key not in demos.extras and (key == ACTION or key in demos.observation_keys):
        found.warnings.append(
            f"'{key}' is constant in column{'s' * (len(constant) > 1)} {listed(constant, 8)}."
        )


def _steps(seconds: float, demos: Demos) -> int:
    return max(5, round(seconds / (demos.control_period or UNKNOWN_PERIOD)))


def _examine_camera(
    found: Findings, demos: Demos, key: str, episodes: list[Episode], frames: np.ndarray
) -> None:
    length, tolerance = _steps(FROZEN_SECONDS, demos), tolerances([e.actions for e in episodes])
    darkness, flicker = (BLACK, CODEC_FLICKER) if frames.dtype == np.uint8 else (0, 0)
    black, frozen, start, low, high = [], [], 0, np.inf, -np.inf
    for episode in episodes:
        peaks, changes = [], []
        for rows in in_blocks(start + np.arange(len(episode)), frames[0].nbytes):
            block = frames[max(start, rows[0] - 1) : rows[-1] + 1].reshape(-1, frames[0].size)
            peaks += block[-len(rows) :].max(1).tolist()
            changes += (np.maximum(block[1:], block[:-1]) - np.minimum(block[1:], block[:-1])).max(1).tolist()
            low = min(low, block.min().item())
        start, high = start + len(episode), max(high, *peaks)
        run = min(length, len(episode))
        if dark := sum(peak <= darkness for peak in peaks):
            black.append(f"{episode.name} ({dark} of {len(episode)} frames)")
        elif run > 2 and _freezes(np.greater(changes, flicker), ~pauses(episode.actions, run, 5 * tolerance)):
            frozen.append(episode.name)
    found.keys[key] |= {"min": [low], "max": [high], "network_shape": list(frames.shape[1:])}
    if black:
        found.warnings.append(f"The camera '{key}' is black in {listed(black)}.")
    if frozen:
        found.warnings.append(f"The camera '{key}' is frozen for {length} steps or more in {listed(frozen)}.")


def _freezes(changed: np.ndarray, robot_moves: np.ndarray) -> bool:
    """Whether frames repeat throughout, or through a run of steps in which the robot moves."""
    repeats = np.convolve(changed, np.ones(len(changed) + 1 - len(robot_moves)), "valid") == 0
    return bool(repeats.all() or (repeats & robot_moves).any())


def _find_pauses(found: Findings, demos: Demos, tracks: list[np.ndarray]) -> None:
    if len({track.shape[1] for track in tracks}) > 1:
        return
    length = _steps(PAUSE_SECONDS, demos)
    tolerance = tolerances([np.nan_to_num(track, posinf=0, neginf=0) for track in tracks])
    if not (np.isfinite(tolerance) & (tolerance > 0)).any():
        return
    still = [pauses(track, length, tolerance) for track in tracks]
    if paused := [f"{e.name} from step {s.argmax()}" for e, s in zip(demos, still, strict=True) if s.any()]:
        found.warnings.append(
            f"There are long pauses, of {length} steps or more, in {listed(paused)}. "
            "A policy can learn to stall there; data.trim_idle cuts those at the ends."
        )


def _find_time_gaps(found: Findings, demos: Demos) -> None:
    timed = [episode for episode in demos if "timestamp" in episode.observations and len(episode) > 1]
    try:
        steps = [np.diff(column_of(e, "timestamp")[:].reshape(len(e), -1)[:, 0].astype(float)) for e in timed]
    except ValueError as error:  # training does not use the timestamps, so they never stop it
        found.warnings.append(f"The timestamps cannot be checked: {error}")
        return
    if not steps:
        return
    usual = float(np.median(np.concatenate(steps)))
    odd = [~((step > 0) & (step < 1.9 * usual)) for step in steps]
    if gaps := [f"{e.name}, step {o.argmax() + 1}" for e, o in zip(timed, odd, strict=True) if o.any()]:
        found.warnings.append(f"The timestamps have gaps, or do not rise, in {listed(gaps)}.")
    if demos.control_period and abs(usual / demos.control_period - 1) > 0.1:
        found.warnings.append(
            f"The timestamps are {usual:.4g} apart, but the stated period is {demos.control_period:.4g} s. "
            "If they are right, set data.control_period."
        )
