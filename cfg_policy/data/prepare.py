"""One input of all episodes, end to end, as the network takes it. Frames are decoded once, into a cache."""

import hashlib
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from cfg_policy.data.columns import Column
from cfg_policy.data.episodes import Episode, column_of
from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import cache_folder
from cfg_policy.log import log
from cfg_policy.policy.reader import NotFiniteError, Reader
from cfg_policy.spec import BARE, Input, Selector

VERSION = 1  # of what a Reader makes of given values
SMALL_STEP_BYTES = 1024  # what is no larger stays in memory
SPARE_BYTES = 64 * 2**20


def prepare(episodes: Sequence[Episode], reader: Reader, env_map: Mapping[str, str]) -> np.ndarray:
    """-> (steps, *shape), or (episodes, *shape) for a goal. It may be a read-only map of a file."""
    item = reader.item
    places = [_place(episode, item, env_map) for episode in episodes]
    columns = [column_of(episode, place.key) for episode, place in zip(episodes, places, strict=True)]
    if item.is_goal:
        columns = [column.view(slice(-1, None)) for column in columns]
    shape, dtype = (sum(map(len, columns)), *item.shape), reader.dtype
    blocks = _read(episodes, columns, places, reader)
    is_large = item.is_camera or math.prod(item.shape) * dtype.itemsize > SMALL_STEP_BYTES
    if not is_large or not all(column.source.stamp for column in columns):
        whole, start = np.empty(shape, dtype), 0
        for block in blocks:
            whole[start : start + len(block)] = block
            start += len(block)
        return whole

    key = hashlib.sha256(repr((VERSION, item.kind, item.shape, item.integer)).encode())
    for column, place in zip(columns, places, strict=True):
        key.update(f"{column.source.stamp}{place.pieces}{len(column)}".encode() + column.rows.tobytes())
    path, size = cache_folder("frames") / key.hexdigest()[:32], math.prod(shape) * dtype.itemsize
    if not _is_whole(path, size):
        _fill(path, size, blocks, item.name)
    return np.asarray(np.memmap(path, dtype, "r", shape=shape))


def _place(episode: Episode, item: Input, env_map: Mapping[str, str]) -> Selector:
    """Its recorded key or, in a policy's own rollouts, where the environment has the input."""
    mapped = Selector.parse(env_map.get(item.name, item.source))
    places = [Selector(item.name)] * item.is_goal + [
        item.selector,
        replace(mapped, key=mapped.key or BARE),
        Selector(item.name),
    ]
    return next(
        (p for p in places if p.key in episode.observations or p.key in episode.labels), item.selector
    )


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


def _read(
    episodes: Sequence[Episode], columns: Sequence[Column], places: Sequence[Selector], reader: Reader
) -> Iterator[np.ndarray]:
    item = reader.item
    for column in tqdm(columns, desc=f"Checking {item.name}", unit="episode", delay=1, leave=False):
        column.source.check()  # so that the last file's damage does not show only after hours of decoding
    with tqdm(total=sum(map(len, columns)), desc=f"Reading {item.name}", unit="step", delay=1) as progress:
        for episode, column, place in zip(episodes, columns, places, strict=True):
            step = len(episode) - len(column)
            try:
                for block in column.blocks():
                    if place == item.selector and place.pieces and block.shape[1:] != item.source_shape:
                        raise CfgPolicyError(
                            f"A step of '{item.selector.key}' has shape {block.shape[1:]}, "
                            f"not {item.source_shape}."
                        )
                    yield reader(block, place)
                    step += len(block)
                    progress.update(len(block))
            except NotFiniteError as error:
                raise not_finite(item.name, episode, step + error.row) from error
            except CfgPolicyError as error:
                raise CfgPolicyError(f"In {episode.name}: {error}") from error


def not_finite(name: str, episode: Episode, step: int) -> CfgPolicyError:
    return CfgPolicyError(
        f"'{name}' holds a NaN or an infinity in {episode.name}, step {step}. "
        "Mend that episode, or leave it out with data.exclude."
    )
