"""Diffusion Policy's layout: data/<key> holds all episodes end to end, and meta/episode_ends cuts them."""

import json
import math
import zipfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import zarr
from zarr.storage import LocalStore, ZipStore

from cfg_policy.data.columns import Column, Columns, Source, check_size, in_blocks, reading, refuse_pointer
from cfg_policy.data.episodes import REWARD, Demos, Episode
from cfg_policy.errors import CfgPolicyError

VERSION = 1  # of what we add to the layout: meta/labels, and the attributes under "cfg_policy"
WHOLE_BYTES = 32 * 2**20  # a slice costs a millisecond, so an array up to this size is read just once
MOST_CHUNK_BYTES = 4 * 2**30
ENDS = "meta/episode_ends"

Folder = Path | zipfile.Path


class Store:
    """A folder, or a zip with or without a top folder."""

    def __init__(self, path: Path) -> None:
        self.path, self.top = path, ""
        self.root: Folder = path
        self.store: LocalStore | ZipStore = LocalStore(path, read_only=True)
        if path.is_file():
            archive = zipfile.ZipFile(path)
            tops = {name.partition(f"{ENDS}/")[0] for name in archive.namelist() if f"{ENDS}/" in name}
            tops = {top for top in tops if not top.startswith("__MACOSX/")}
            if len(tops) != 1:
                raise CfgPolicyError(f"{path} must hold one zarr store with {ENDS}, but holds {len(tops)}.")
            self.top = tops.pop()
            self.root, self.store = zipfile.Path(archive, self.top), ZipStore(path, mode="r")

    def arrays(self, group: str) -> Iterator[str]:
        """Found without opening them, so that one with an unknown codec stops only a run that uses it."""
        folder = self.root / group
        description = folder / "zarr.json"
        is_array = description.is_file() and json.loads(description.read_bytes())["node_type"] == "array"
        if is_array or (folder / ".zarray").is_file():
            yield group
        elif folder.exists():
            for name in sorted(child.name for child in folder.iterdir() if child.is_dir()):
                yield from self.arrays(f"{group}/{name}")


class Array(Source):
    """Nothing is read or checked until it is used."""

    def __init__(self, store: Store, name: str, length: int | None, fill_missing: bool) -> None:
        self.store, self.name, self.length, self.fill_missing = store, name, length, fill_missing
        self.folder, self.where = store.root / name, store.path / name

    @cached_property
    def array(self) -> zarr.Array:
        with reading(self.where):
            if (old := self.folder / ".zarray").is_file() and b"imagecodecs" in old.read_bytes():
                from imagecodecs.numcodecs import register_codecs

                register_codecs(verbose=False)
            array = zarr.open_array(self.store.store, path=self.store.top + self.name, mode="r")
        check_size(self.where, array.shape, array.dtype.itemsize)
        if math.prod(array.chunks) * array.dtype.itemsize > MOST_CHUNK_BYTES:
            raise CfgPolicyError(
                f"{self.where} declares chunks of size {array.chunks}, past the limit of 4 GiB."
            )
        if self.length is not None and array.shape[:1] != (self.length,):
            raise CfgPolicyError(
                f"{ENDS} calls for {self.length} rows, but {self.where} has shape {array.shape}."
            )
        if not self.fill_missing:
            self._check_chunks(array)
        return array

    @cached_property
    def whole(self) -> np.ndarray:
        return self._read(slice(None))

    def check(self) -> None:
        _ = self.array

    def blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for part in in_blocks(rows, self.array.nbytes // self.array.shape[0]):
            if self.array.nbytes <= WHOLE_BYTES:
                yield self.whole[part]
            else:
                yield self._read(slice(int(part[0]), int(part[-1]) + 1))[part - part[0]]

    def identity(self) -> tuple[object, Iterable[Path]]:
        files = sorted(self.where.rglob("*")) if self.store.path.is_dir() else [self.store.path]
        return (self.name, self.fill_missing), files

    def _read(self, rows: slice) -> np.ndarray:
        try:
            with reading(self.where):
                return np.asarray(self.array[rows])
        except CfgPolicyError:
            for file in self.where.rglob("*"):
                refuse_pointer(file)
            raise

    def _check_chunks(self, array: zarr.Array) -> None:
        chunk = array.shards or array.chunks
        grid = [math.ceil(size / step) for size, step in zip(array.shape, chunk, strict=True)]
        for flat in range(math.prod(grid)):
            place = tuple(map(int, np.unravel_index(flat, grid)))
            if not (file := self.folder / array.metadata.encode_chunk_key(place)).exists():
                first, last = place[0] * chunk[0], min((place[0] + 1) * chunk[0], array.shape[0]) - 1
                raise CfgPolicyError(
                    f"The chunk {file} is absent, so rows {first} to {last} would read as "
                    f"{array.fill_value}. Copy the store again or, if they truly hold that value, "
                    "set fill_missing_chunks to true."
                )


def read_zarr(path: Path, fill_missing: bool) -> Demos:
    with reading(path):
        store = Store(path)
        root = zarr.open_group(store.store, path=store.top, mode="r", use_consolidated=False)
        about = root.attrs.asdict().get("cfg_policy", {})
        assert isinstance(about, dict)
        names = [*store.arrays("data"), *store.arrays("meta")]
    if about.get("version", VERSION) != VERSION:
        raise CfgPolicyError(f"{path} has format version {about['version']}. Upgrade cfg-policy to read it.")
    if ENDS not in names:
        raise CfgPolicyError(f"{path} has no array {ENDS}. It has {names}.")
    ends = _episode_ends(Array(store, ENDS, None, fill_missing))

    def under(prefix: str, length: int) -> dict[str, Array]:
        # Zarr leaves out chunks that are all zero, as sparse rewards often are. Only their use is refused.
        return {
            name.removeprefix(prefix): Array(store, name, length, fill_missing or name == f"data/{REWARD}")
            for name in names
            if name.startswith(prefix)
        }

    data = under("data/", ends[-1])
    labels = {name: array.whole.tolist() for name, array in under("meta/labels/", len(ends)).items()}
    episodes = []
    for number, (start, end) in enumerate(pairwise([0, *ends])):
        rows = np.arange(start, end)
        columns = Columns({key: Column(array, rows) for key, array in data.items()})
        episodes.append(
            Episode(columns, None, None, {k: v[number] for k, v in labels.items()}, number=number)
        )
    kind = f"zarr v{root.metadata.zarr_format}"
    demos = Demos(episodes, about.get("column_names", {}), about.get("control_period"), kind)
    try:
        if REWARD in data:
            Array(store, f"data/{REWARD}", ends[-1], fill_missing).check()
    except CfgPolicyError as error:
        demos.faults[REWARD] = str(error)
    return demos


def _episode_ends(array: Array) -> list[int]:
    ends = array.whole if array.array.ndim == 1 else np.empty(0)
    if not len(ends) or ends.dtype.kind not in "iuf" or not (ends % 1 == 0).all():
        raise CfgPolicyError(f"{array.where} must list a whole number for each of at least one episode.")
    for number, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if end <= start:
            raise CfgPolicyError(
                f"{array.where} must rise, but episode {number} starts at row {start} and ends at {end}."
            )
    check_size(array.where, (int(ends[-1]),), 1)
    return ends.astype(int).tolist()
