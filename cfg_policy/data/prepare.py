"""One input of all episodes, end to end, as the network takes it. Frames are decoded once, into a cache."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from cfg_policy.data.columns import KEPT_STEP_BYTES, Column
from cfg_policy.data.episodes import Episode, column_of
from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import cache_folder, write_json
from cfg_policy.log import log
from cfg_policy.policy.reader import NotFiniteError, Reader, picture_shape
from cfg_policy.spec import Input, Selector

VERSION = 1  # of what a Reader makes of given values
SPARE_BYTES = 64 * 2**20


def prepare(episodes: Sequence[Episode], reader: Reader, env_map: Mapping[str, str]) -> np.ndarray:
    """-> (steps, *shape), or (episodes, *shape) for a goal. It may be a read-only map of a file."""
    item, dtype = reader.item, reader.dtype
    parts = [Part.of(episode, item, env_map) for episode in episodes]
    shape = sum(len(part.column) for part in parts), *item.shape
    step_bytes = math.prod(item.shape) * dtype.itemsize
    if not (item.is_camera or step_bytes > KEPT_STEP_BYTES) or not all(p.column.source.stamp for p in parts):
        whole, start = np.empty(shape, dtype), 0
        for block in _read(parts, reader, {}):
            whole[start : start + len(block)] = block
            start += len(block)
        return whole

    keys, folder = [part.key(item) for part in parts], cache_folder("frames")
    path = folder / hashlib.sha256("".join(keys).encode()).hexdigest()[:32]
    if not _is_whole(path, shape[0] * step_bytes):
        _fill(path, shape[0] * step_bytes, _read(parts, reader, _cached(folder, keys, reader)), item.name)
        write_json(
            path.with_suffix(".json"), [(key, len(p.column)) for key, p in zip(keys, parts, strict=True)]
        )
    return np.asarray(np.memmap(path, dtype, "r", shape=shape))


class Part(NamedTuple):
    """One episode's share of an input."""

    episode: Episode
    place: Selector
    column: Column

    @classmethod
    def of(cls, episode: Episode, item: Input, env_map: Mapping[str, str]) -> "Part":
        """Under its recorded key or, in rollouts, as the policy or the robot had it."""
        places = [Selector(item.own_key), item.selector, Selector.parse(env_map.get(item.name, item.source))]
        place = next((p for p in places if episode.has(p.key)), item.selector)
        column = column_of(episode, place.key)
        return cls(episode, place, column.view(slice(-1, None)) if item.is_goal else column)

    def key(self, item: Input) -> str:
        facts = VERSION, item.kind, item.shape, item.integer, self.place.pieces, self.column.source.stamp
        return hashlib.sha256(repr(facts).encode() + self.column.rows.tobytes()).hexdigest()[:32]


def _cached(folder: Path, keys: list[str], reader: Reader) -> dict[int, np.ndarray]:
    """By place, those episodes that the cache has decoded already, for another choice of episodes."""
    found: dict[int, np.ndarray] = {}
    places = {key: place for place, key in enumerate(keys)}
    for index in folder.glob("*.json"):
        with suppress(OSError, ValueError):
            contents = json.loads(index.read_bytes())
            if any(key in places for key, _ in contents):
                ends = np.cumsum([length for _, length in contents])
                frames = np.memmap(
                    index.with_suffix(""), reader.dtype, "r", shape=(ends[-1], *reader.item.shape)
                )
                for (key, length), end in zip(contents, ends, strict=True):
                    found |= {places[key]: frames[end - length : end]} if key in places else {}
    return found


def _is_whole(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _fill(path: Path, size: int, blocks: Iterator[np.ndarray], name: str) -> None:
    """One process writes a draft and renames it. Others wait, and then find the work done."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock, draft = FileLock(path.with_suffix(".lock")), path.with_suffix(".draft")
    if draft.exists():
        log.info(f"Another process began to prepare '{name}'. Waiting for it, if it still runs.")
    with lock:
        if _is_whole(path, size):
            return
        _remove_abandoned(path.parent, draft)
        first = next(blocks)  # damaged data is the cause to name, even if the disk is small too
        if (free := shutil.disk_usage(path.parent).free) < size + SPARE_BYTES:
            raise CfgPolicyError(
                f"The frames of '{name}' need {size / 1e9:.3g} GB in {path.parent}, and {free / 1e9:.3g} GB "
                "is free. Empty that folder, set CFG_POLICY_CACHE to a larger disk, or lower image_size."
            )
        try:
            with draft.open("wb") as file:
                for block in chain([first], blocks):
                    file.write(np.ascontiguousarray(block).data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _remove_abandoned(folder: Path, own: Path) -> None:
    """Drafts of processes that were killed."""
    own.unlink(missing_ok=True)
    for draft in folder.glob("*.draft"):
        with suppress(Timeout), FileLock(draft.with_suffix(".lock"), timeout=0):
            draft.unlink(missing_ok=True)


def _read(parts: Sequence[Part], reader: Reader, ready: Mapping[int, np.ndarray]) -> Iterator[np.ndarray]:
    name = reader.item.name
    # So that the last file's damage does not show only after hours of decoding.
    for number in tqdm(range(len(parts)), desc=f"Checking {name}", unit="episode", delay=1, leave=False):
        if number not in ready:
            parts[number].column.source.check()
    with tqdm(
        total=sum(len(part.column) for part in parts), desc=f"Reading {name}", unit="step", delay=1
    ) as bar:
        for number, (episode, place, column) in enumerate(parts):
            step, convert = len(episode) - len(column), partial(_convert, place=place, reader=reader)
            try:
                for block in [ready[number]] if number in ready else map(convert, column.blocks()):
                    yield block
                    step += len(block)
                    bar.update(len(block))
            except NotFiniteError as error:
                raise not_finite(name, episode, step + error.row) from error
            except CfgPolicyError as error:
                raise CfgPolicyError(f"In {episode.name}: {error}") from error


def _convert(block: np.ndarray, place: Selector, reader: Reader) -> np.ndarray:
    item, shape = reader.item, block.shape[1:]
    if place == item.selector and place.pieces and shape != item.source_shape:
        raise CfgPolicyError(f"A step of '{place.key}' has shape {shape}, not {item.source_shape}.")
    if item.is_camera and (here := picture_shape(shape)) and (usual := picture_shape(item.source_shape)):
        is_same_view = (
            math.isclose(here[0] / here[1], usual[0] / usual[1], rel_tol=0.01) and here[2] == usual[2]
        )
        reader = Reader(replace(item, source_shape=shape)) if is_same_view else reader
    return reader(block, place)


def not_finite(name: str, episode: Episode, step: int) -> CfgPolicyError:
    recorded = episode.steps[step] if episode.steps else step
    return CfgPolicyError(
        f"'{name}' holds a NaN or an infinity in {episode.name}, step {recorded}. "
        "Mend that episode, or leave it out with data.exclude."
    )
