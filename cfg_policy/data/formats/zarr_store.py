"""Reads Diffusion Policy's layout: data/<key> holds all episodes end to end; meta/episode_ends cuts them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import zarr

from cfg_policy.data.episodes import ACTION, Demos, Episode
from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import PathLike

REWARD = "reward"
VERSION = 1  # of what we add to the layout: meta/labels, and the attributes under "cfg_policy"
WHOLE_BYTES = 128 * 2**20  # a slice costs a millisecond, so an array up to this size is read just once


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except CfgPolicyError:
        raise
    except Exception as error:  # each codec has exceptions of its own
        raise CfgPolicyError(f"Cannot read {what}: {type(error).__name__}: {error}") from error


class Column:
    """One array of a store. Nothing is read or checked until it is used."""

    def __init__(self, array: zarr.Array, store: Path, rows: int | None, fill_missing: bool) -> None:
        self.array, self.folder = array, store / array.path
        self.rows, self.fill_missing = rows, fill_missing

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        with _reading(str(self.folder)):
            return np.array(self._checked[rows])

    @cached_property
    def _checked(self) -> np.ndarray | zarr.Array:
        array = self.array
        if self.rows is not None and array.shape[:1] != (self.rows,):
            raise CfgPolicyError(
                f"meta/episode_ends calls for {self.rows} rows, but {self.folder} has shape {array.shape}."
            )
        if not self.fill_missing:
            self._check_chunks()
        return np.asarray(array[...]) if array.nbytes <= WHOLE_BYTES else array

    def _check_chunks(self) -> None:
        chunk = self.array.shards or self.array.chunks
        grid = [math.ceil(size / step) for size, step in zip(self.array.shape, chunk, strict=True)]
        for flat in range(math.prod(grid)):
            place = tuple(map(int, np.unravel_index(flat, grid)))
            if not (file := self.folder / self.array.metadata.encode_chunk_key(place)).exists():
                first, last = place[0] * chunk[0], min((place[0] + 1) * chunk[0], self.array.shape[0]) - 1
                raise CfgPolicyError(
                    f"The chunk {file} is absent, so rows {first} to {last} would read as "
                    f"{self.array.fill_value}. Copy the store again or, if they truly hold that value, "
                    "set fill_missing_chunks to true."
                )


class Rows(Mapping[str, np.ndarray]):
    """One episode's rows of some columns, read when asked for."""

    def __init__(self, columns: dict[str, Column], rows: slice) -> None:
        self.columns, self.rows = columns, rows

    def __getitem__(self, key: str) -> np.ndarray:
        return self.columns[key].read(self.rows)

    def __contains__(self, key: object) -> bool:
        return key in self.columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)


def open_demos(path: PathLike, fill_missing_chunks: bool = False) -> Demos:
    """Open a zarr folder, version 2 or 3, as a sequence of episodes. Nothing is ever written to it."""
    path = Path(path).expanduser()
    if not path.exists():
        raise CfgPolicyError(f"There are no demonstrations at {path}: the path does not exist.")
    if not is_store(path):
        inside = [str(child) for child in sorted(path.glob("*")) if is_store(child)]
        hint = f"Did you mean {inside[0]}?" if inside else "Give the folder that holds data/ and meta/."
        raise CfgPolicyError(f"{path} is not a zarr folder. {hint}")
    with _reading(str(path)):
        root = zarr.open_group(path, mode="r", use_consolidated=False)
        arrays = {name: node for name, node in root.members(max_depth=None) if isinstance(node, zarr.Array)}
        about = root.attrs.asdict().get("cfg_policy", {})
    assert isinstance(about, dict)
    if about.get("version", VERSION) != VERSION:
        raise CfgPolicyError(f"{path} has format version {about['version']}. Upgrade cfg-policy to read it.")
    for needed in ("meta/episode_ends", f"data/{ACTION}"):
        if needed not in arrays:
            raise CfgPolicyError(f"{path} has no array {needed}. It has {sorted(arrays)}.")

    def columns(prefix: str, rows: int) -> dict[str, Column]:
        return {
            name.removeprefix(prefix): Column(array, path, rows, fill_missing_chunks)
            for name, array in sorted(arrays.items())
            if name.startswith(prefix)
        }

    ends = _episode_ends(Column(arrays["meta/episode_ends"], path, None, fill_missing_chunks))
    data = columns("data/", ends[-1])
    actions = data.pop(ACTION).read()
    # Zarr leaves out chunks that are all zero, as sparse rewards often are.
    rewards = Column(data.pop(REWARD).array, path, ends[-1], True).read() if REWARD in data else None
    labels = {name: column.read().tolist() for name, column in columns("meta/labels/", len(ends)).items()}
    episodes = [
        Episode(
            Rows(data, slice(start, end)),
            actions[start:end],
            None if rewards is None else rewards[start:end],
            {name: values[number] for name, values in labels.items()},
        )
        for number, (start, end) in enumerate(pairwise([0, *ends]))
    ]
    return Demos(episodes, about.get("column_names", {}), about.get("control_period"))


def is_store(path: Path) -> bool:
    return (path / ".zgroup").is_file() or (path / "zarr.json").is_file()


def _episode_ends(column: Column) -> list[int]:
    ends = column.read()
    if ends.ndim != 1 or not len(ends) or ends.dtype.kind not in "iuf" or not (ends == ends.round()).all():
        raise CfgPolicyError(f"{column.folder} must list a whole number for each of at least one episode.")
    for number, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if end <= start:
            raise CfgPolicyError(
                f"{column.folder} must rise, but episode {number} starts at row {start} and ends at {end}."
            )
    return ends.astype(int).tolist()
