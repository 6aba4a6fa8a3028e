"""Writes demonstrations in Diffusion Policy's layout, as zarr version 2 so that its tools read them too."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import zarr

from cfg_policy.data.episodes import REWARD, Demos, Episode, checked, column_of, per_step
from cfg_policy.data.formats.zarr_store import VERSION
from cfg_policy.data.opening import format_of
from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import PathLike, atomic
from cfg_policy.settings import check_range
from cfg_policy.spec import ACTION

CHUNK_BYTES = 2**20
BUFFER_BYTES = 64 * 2**20


def write_demos(
    path: PathLike,
    episodes: Iterable[Episode],
    column_names: Mapping[str, Sequence[str]] | None = None,
    control_period: float | None = None,
    overwrite: bool = False,
) -> Path:
    """Write episodes, which may come from a generator. The store appears only once it is whole.

    `column_names` is by key, with the actions' under "action"; `control_period` is in seconds.
    """
    path = Path(path).expanduser().resolve()
    check_range(1e-6, control_period=control_period)
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        if not (format_of(path) == "zarr" and (path / "meta/episode_ends").is_dir()):
            raise CfgPolicyError(f"{path} exists and is not a set of demonstrations. Choose another path.")
        if not overwrite:
            raise CfgPolicyError(f"{path} already exists. Choose another path, or ask to overwrite it.")
    if isinstance(episodes, Demos) and episodes:
        column_names = column_names or _fitting_names(episodes)
        control_period = control_period or episodes.control_period
    control_period = control_period and float(control_period)
    names = {key: list(columns) for key, columns in (column_names or {}).items()}

    with atomic(path) as draft:
        root = zarr.open_group(draft, mode="w", zarr_format=2)
        root.attrs["cfg_policy"] = {
            "version": VERSION,
            "column_names": names,
            "control_period": control_period,
        }
        first: dict[str, np.ndarray] = {}
        waiting: list[dict[str, np.ndarray]] = []
        steps = size = 0
        for number, episode in enumerate(episodes):
            arrays = _arrays(checked(episode, number), steps)
            if not first:
                first = arrays
                _check_column_names(names, first)
            _check_alike(arrays, first, number)
            waiting.append(arrays)
            steps += len(episode)
            size += sum(array.nbytes for array in arrays.values())
            if size >= BUFFER_BYTES:
                _append(root, waiting)
                waiting, size = [], 0
        if not first:
            raise CfgPolicyError("There are no episodes to write.")
        _append(root, waiting)
    return path


def _fitting_names(demos: Demos) -> dict[str, list[str]]:
    """A set's own column names, less any that do not fit their keys."""
    first = demos[0]
    shapes = {key: column_of(first, key).shape for key in first.observations} | {ACTION: first.actions.shape}
    return {
        key: names for key, names in demos.column_names.items() if shapes.get(key, ())[1:] == (len(names),)
    }


def _arrays(episode: Episode, start: int) -> dict[str, np.ndarray]:
    """What one episode adds to each array of the store."""
    arrays = {f"data/{ACTION}": episode.actions}
    for key, values in episode.observations.items():
        if key in (ACTION, REWARD, ""):
            raise CfgPolicyError(f"Observations must be a mapping of names other than {ACTION} and {REWARD}.")
        arrays[f"data/{key}"] = per_step(values, key, episode)
    if episode.rewards is not None:
        arrays[f"data/{REWARD}"] = per_step(episode.rewards, "rewards", episode).astype(float)
    for name, value in episode.labels.items():
        if np.ndim(value):
            raise CfgPolicyError(f"The label '{name}' must be one value. Values per step are observations.")
        arrays[f"meta/labels/{name}"] = np.asarray([value])
    arrays["meta/episode_ends"] = np.asarray([start + len(episode)], dtype=np.int64)
    # Copies, since a generator may fill the same buffers again. Strings take any length.
    for key, array in arrays.items():
        if array.dtype.kind == "O" and not all(isinstance(value, str) for value in array.flat):
            raise CfgPolicyError(f"{key} in {episode.name} must hold numbers or strings.")
        arrays[key] = array.astype(np.dtypes.StringDType() if array.dtype.kind in "USO" else array.dtype)
    return arrays


def _check_column_names(names: dict[str, list[str]], first: dict[str, np.ndarray]) -> None:
    for key, columns in names.items():
        if f"data/{key}" not in first or first[f"data/{key}"].shape[1:] != (len(columns),):
            raise CfgPolicyError(
                f"column_names has {len(columns)} names for '{key}', which no such key fits."
            )


def _check_alike(arrays: dict[str, np.ndarray], first: dict[str, np.ndarray], number: int) -> None:
    if arrays.keys() != first.keys():
        raise CfgPolicyError(f"Episode {number} has {sorted(arrays)}, but episode 0 has {sorted(first)}.")
    for key, array in arrays.items():
        model = first[key]
        fits = np.can_cast(array.dtype, model.dtype, "same_kind" if model.dtype.kind == "f" else "safe")
        if array.shape[1:] != model.shape[1:] or not fits:
            raise CfgPolicyError(
                f"A step of {key} is {array.dtype} {array.shape[1:]} in episode {number}, "
                f"but {model.dtype} {model.shape[1:]} in episode 0."
            )


def _append(root: zarr.Group, episodes: list[dict[str, np.ndarray]]) -> None:
    for key in episodes[0] if episodes else ():
        values = np.concatenate([episode[key] for episode in episodes])
        if key not in root:
            rows = min(max(1, CHUNK_BYTES // max(1, values[:1].nbytes)), 8192)
            root.create_array(
                key, shape=(0, *values.shape[1:]), chunks=(rows, *values.shape[1:]), dtype=values.dtype
            )
        array = root[key]
        assert isinstance(array, zarr.Array)
        # With every chunk written, an absent one can only be a lost one.
        array.with_config({"write_empty_chunks": True}).append(values)
