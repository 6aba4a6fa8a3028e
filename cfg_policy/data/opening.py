"""Recognises a format from what is on disk. A reader's library is imported only when it is needed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cfg_policy.data.columns import Columns, refuse_pointer
from cfg_policy.data.episodes import REWARD, Demos, Episode, checked
from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import PathLike
from cfg_policy.spec import ACTION

HDF5_SUFFIXES = (".hdf5", ".h5")
MOST_ACTION_COLUMNS = 4096


def format_of(path: Path) -> str | None:
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"\x89HDF" or path.suffix in HDF5_SUFFIXES:
            return "hdf5"
        return "zarr" if start == b"PK\x03\x04" or path.suffix == ".zip" else None
    marks = {
        ".zgroup": "zarr",
        "zarr.json": "zarr",
        "meta/info.json": "lerobot",
        "data/metadata.json": "minari",
        "metadata.json": "minari",
    }
    found = next((name for mark, name in marks.items() if (path / mark).is_file()), None)
    return found or ("hdf5" if hdf5_files(path) else None)


def hdf5_files(path: Path) -> list[Path]:
    inside = (file for file in sorted(path.glob("[!.]*")) if file.suffix in HDF5_SUFFIXES)
    return [path] if path.is_file() else list(inside)


def open_demos(
    path: PathLike, fill_missing_chunks: bool = False, action: str | Sequence[str] | None = None
) -> Demos:
    """Open zarr, LeRobot, robomimic or Minari data as a sequence of episodes. Nothing is ever written to it.

    `action` names the keys that, side by side, are the actions, where the data has no such key of its own.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise CfgPolicyError(f"There are no demonstrations at {path}: the path does not exist.")
    refuse_pointer(path)
    match format_of(path):
        case "zarr":
            from cfg_policy.data.formats.zarr_store import read_zarr

            demos = read_zarr(path, fill_missing_chunks)
        case "lerobot":
            from cfg_policy.data.formats.lerobot import read_lerobot

            demos = read_lerobot(path)
        case "hdf5":
            from cfg_policy.data.formats.robomimic import read_robomimic

            demos = read_robomimic(hdf5_files(path))
        case "minari":
            from cfg_policy.data.formats.minari_set import read_minari

            demos = read_minari(path if (path / "metadata.json").is_file() else path / "data")
        case _:
            near = [other for other in [*sorted(path.glob("*/")), *path.parents[:2]] if format_of(other)]
            hint = f" Did you mean {near[0]}?" if near else ""
            raise CfgPolicyError(f"{path} is not zarr, LeRobot, robomimic HDF5 or Minari data.{hint}")
    if not demos:
        raise CfgPolicyError(f"{path} holds no episodes. {' '.join(demos.notes)}")

    keys = [action] if isinstance(action, str) else list(action or ())
    keys = (
        keys
        or [key for key in (ACTION, "actions") if key in demos.observation_keys and key not in demos.extras][
            :1
        ]
    )
    keys = keys or [ACTION]
    demos.episodes = [_with_actions(episode, keys, path) for episode in demos]
    names = [demos.column_names.get(key) for key in keys]
    demos.column_names.pop(ACTION, None)
    if all(names):
        demos.column_names[ACTION] = [name for some in names for name in some or ()]
    return demos


def _with_actions(episode: Episode, keys: list[str], path: Path) -> Episode:
    assert isinstance(episode.observations, Columns)
    columns = dict(episode.observations.lazy)
    if missing := [key for key in keys if key not in columns]:
        raise CfgPolicyError(
            f"{path} has no actions in {episode.name}: there is no key '{missing[0]}' among {list(columns)}. "
            "If other keys hold the commands, name them in data.action."
        )
    for key in keys:
        if np.prod(columns[key].shape[1:]) > MOST_ACTION_COLUMNS:
            raise CfgPolicyError(
                f"'{key}' in {path} has size {columns[key].shape}: too many columns for actions."
            )
    actions = np.concatenate([columns[key][:].reshape(len(columns[key]), -1) for key in keys], axis=1)
    columns.pop(ACTION, None)
    rewards = columns.pop(REWARD)[:].reshape(len(actions), -1).sum(1) if REWARD in columns else None
    return checked(
        replace(episode, observations=Columns(columns), actions=actions, rewards=rewards), episode.number
    )
