"""Columns of parquet files, with the types and shapes that their rows really have."""

import io
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet
from PIL import Image

from cfg_policy.data.columns import KEPT_STEP_BYTES, Source, check_size, in_blocks, reading
from cfg_policy.data.formats.video import stacked


def to_numpy(values: pa.Array) -> np.ndarray:
    """Nested lists become axes, and nulls NaN. Rows that differ in length stay objects."""
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    if not hasattr(values, "value_lengths") or not len(values):
        return values.to_numpy(zero_copy_only=False)
    lengths = pyarrow.compute.unique(values.value_lengths()).drop_null()
    if len(lengths) != 1:
        return values.to_numpy(zero_copy_only=False)
    inner = to_numpy(values.flatten())
    rows = inner.reshape(len(values) - values.null_count, lengths[0].as_py(), *inner.shape[1:])
    if not values.null_count:
        return rows
    filled = np.full((len(values), *rows.shape[1:]), np.nan)
    filled[to_numpy(values.is_valid())] = rows
    return filled


def open_parquet(path: Path, root: Path) -> tuple[int, dict[str, Source]]:
    """The number of rows, and a source per column."""
    with reading(path), pyarrow.parquet.ParquetFile(path) as file:
        length, schema = file.metadata.num_rows, file.schema_arrow
    check_size(path, (length,), 1)
    return length, {
        field.name: Pictures(path, field.name, root)
        if _holds_pictures(field.type)
        else Numbers(path, field.name)
        for field in schema
    }


def _holds_pictures(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}


class Numbers(Source):
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self.values: np.ndarray | None = None

    def blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        values = _column(self) if self.values is None else self.values
        if values[:1].nbytes <= KEPT_STEP_BYTES:
            self.values = values
        return (values[part] for part in in_blocks(rows, values[:1].nbytes))

    def identity(self) -> tuple[object, Iterable[Path]]:
        return self.name, [self.path]


@lru_cache(maxsize=1)  # the next episode is usually in the same file
def _column(source: Numbers) -> np.ndarray:
    with reading(source.path), pyarrow.parquet.ParquetFile(source.path) as file:
        return to_numpy(file.read([source.name], use_threads=False)[source.name].combine_chunks())


class Pictures(Source):
    """Encoded pictures, each inline or in a file under `root`."""

    is_encoded = True

    def __init__(self, path: Path, name: str, root: Path) -> None:
        self.path, self.name, self.root = path, name, root

    def blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        with reading(self.path, f" ('{self.name}')"):
            yield from stacked(self._decode(rows))

    def identity(self) -> tuple[object, Iterable[Path]]:
        return self.name, [self.path]

    def _decode(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        about = pyarrow.parquet.read_metadata(self.path)
        starts = np.cumsum([0, *(about.row_group(i).num_rows for i in range(about.num_row_groups))])
        for row, group in zip(rows, np.searchsorted(starts, rows, "right") - 1, strict=True):
            cell = _row_group(self, int(group))[int(row - starts[group])].as_py()
            with Image.open(
                io.BytesIO(cell["bytes"]) if cell["bytes"] else self.root / cell["path"]
            ) as picture:
                yield np.asarray(picture.convert("RGB") if picture.mode in ("P", "CMYK", "LA") else picture)


@lru_cache(maxsize=1)  # the next episode is usually in the same group
def _row_group(source: Pictures, group: int) -> pa.ChunkedArray:
    with pyarrow.parquet.ParquetFile(source.path) as file:
        return file.read_row_group(group, [source.name])[source.name]
