"""Arrays that stay on disk until they are used, and then come a block at a time."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cfg_policy.errors import CfgPolicyError

MOST_STEPS = 50_000_000
MOST_STEP_BYTES = 256 * 2**20
BLOCK_BYTES = 16 * 2**20
KEPT_STEP_BYTES = 1024  # a key that is no larger stays in memory
LFS_POINTER = b"version https://git-lfs"


@contextmanager
def reading(file: Path, part: str = "") -> Iterator[None]:
    """Whatever goes wrong inside is blamed on this file."""
    try:
        yield
    except CfgPolicyError:
        raise
    except Exception as error:  # each format and codec has exceptions of its own
        refuse_pointer(file)
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise CfgPolicyError(f"Cannot read {file}{part}. Is it truncated or damaged? {cause}") from error


def refuse_pointer(file: Path) -> None:
    if file.is_file() and file.stat().st_size < 1024 and file.read_bytes().startswith(LFS_POINTER):
        raise CfgPolicyError(f"{file} is a Git LFS pointer, not the data. Run 'git lfs pull' in its clone.")


def check_size(where: object, shape: tuple[int, ...], item_bytes: int) -> None:
    if shape and (shape[0] > MOST_STEPS or math.prod(shape[1:]) * item_bytes > MOST_STEP_BYTES):
        raise CfgPolicyError(
            f"{where} declares the size {shape}, past the limits of {MOST_STEPS:,} steps "
            f"and {MOST_STEP_BYTES // 2**20} MiB a step. Is its description damaged?"
        )


def in_blocks(rows: np.ndarray, step_bytes: int) -> Iterator[np.ndarray]:
    """Rising row numbers, cut so that the span of each part fits in a block."""
    parts = (rows - rows[0]) // max(1, BLOCK_BYTES // max(1, step_bytes))
    yield from np.split(rows, np.flatnonzero(np.diff(parts)) + 1)


class Source(ABC):
    """The rows of one key."""

    is_encoded = False  # as pictures or video, so that a whole episode may not fit in memory

    @abstractmethod
    def blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Rising row numbers -> their values, in blocks (count, *step shape)."""

    def check(self) -> None:  # noqa: B027
        """Refuse damage that shows without decoding."""

    def identity(self) -> tuple[object, Iterable[Path]] | None:
        """What picks these rows out of which files, if they are on disk."""
        return None

    @cached_property
    def stamp(self) -> str | None:
        """Changes whenever the files do."""
        if (identity := self.identity()) is None:
            return None
        part, files = identity
        states = [
            (str(file.resolve()), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files
        ]
        return hashlib.sha256(repr((part, states)).encode()).hexdigest()


class InMemory(Source):
    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return (self.values[part] for part in in_blocks(rows, self.values[:1].nbytes))


class Column:
    """Some rows of a source. Like an array, it has a shape and an index, which reads only what it picks."""

    def __init__(self, source: Source, rows: np.ndarray) -> None:
        self.source, self.rows = source, rows

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _empty(self) -> np.ndarray:
        return self[:1][:0].copy()

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self._empty.shape[1:]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._empty.dtype

    def blocks(self) -> Iterator[np.ndarray]:
        return self.source.blocks(self.rows)

    def view(self, rows: slice | np.ndarray) -> "Column":
        return Column(self.source, self.rows[rows])

    def __getitem__(self, index: Any) -> np.ndarray:
        first, *rest = index if isinstance(index, tuple) else (index,)
        if first is Ellipsis or first is None:
            return self[:][index]
        wanted = np.asarray(self.rows[first])
        rows, places = np.unique(wanted, return_inverse=True)
        values = np.concatenate(list(self.source.blocks(rows))) if len(rows) else self._empty
        if not np.array_equal(rows, wanted):
            values = values[places.reshape(wanted.shape)]
        return values[*[slice(None)] * wanted.ndim, *rest] if rest else values

    def __iter__(self) -> Iterator[np.ndarray]:
        return (row for block in self.blocks() for row in block)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[:].astype(dtype, copy=False) if dtype else self[:]


class Columns(Mapping[str, Any]):
    """An episode's observations: arrays, read when asked for. Encoded frames come as a lazy Column."""

    def __init__(self, lazy: dict[str, Column]) -> None:
        self.lazy = lazy

    def __getitem__(self, key: str) -> Any:
        column = self.lazy[key]
        return column if column.source.is_encoded else column[:]

    def __contains__(self, key: object) -> bool:
        return key in self.lazy

    def __iter__(self) -> Iterator[str]:
        return iter(self.lazy)

    def __len__(self) -> int:
        return len(self.lazy)
