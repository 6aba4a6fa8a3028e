"""Recognises a format from what is on disk. A reader's library is imported only when it is needed."""

import re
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
UMI_PARTS = ("eef_pos", "eef_rot_axis_angle", "gripper_width")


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
        "main_data.hdf5": "minari",
        "0/metadata.json": "minari",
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
    demos = read_demos(path, fill_missing_chunks, action)
    for cause in demos.broken.values():
        raise CfgPolicyError(cause)
    return demos


def read_demos(path: PathLike, fill_missing_chunks: bool, action: str | Sequence[str] | None) -> Demos:
    """Episodes that cannot be read are only noted, since a view may leave them out."""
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
    if not demos and not demos.broken:
        raise CfgPolicyError(f"{path} holds no episodes. {' '.join(demos.notes)}")

    keys = _action_keys(demos, [action] if isinstance(action, str) else list(action or ()))
    episodes, demos.episodes = demos.episodes, []
    for episode in episodes:
        try:
            demos.episodes.append(_with_actions(episode, keys, demos, path))
        except CfgPolicyError as error:
            demos.broken[episode.number] = str(error)
    names = [demos.column_names.get(key) for key in keys]
    demos.column_names.pop(ACTION, None)
    if all(names):
        demos.column_names[ACTION] = [name for some in names for name in some or ()]
    return demos


def _action_keys(demos: Demos, named: list[str]) -> list[str]:
    known = demos.observation_keys
    if named:  # robomimic's actions are under our name for them
        return [ACTION if key == "actions" and key not in known else key for key in named]
    robots = [match[1] for key in known if (match := re.fullmatch(r"(robot\d+)_eef_rot_axis_angle", key))]
    poses = [f"{robot}_{part}" for robot in sorted(robots) for part in UMI_PARTS]
    if poses and set(poses) <= set(known) and ACTION not in known:
        demos.poses = frozenset(poses)
        demos.notes.append(f"UMI records no actions, so they are the next step's {', '.join(poses)}.")
        return poses
    return ["actions" if "actions" in known and ACTION not in known else ACTION]


def _with_actions(episode: Episode, keys: list[str], demos: Demos, path: Path) -> Episode:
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
    if demos.poses:
        actions = np.concatenate([actions[1:], actions[-1:]])
    rewards = None
    try:
        rewards = columns.pop(REWARD)[:].reshape(len(actions), -1).sum(1) if REWARD in columns else None
    except (ValueError, TypeError) as error:
        demos.faults[REWARD] = f"The rewards of {episode.name} in {path} cannot be read. {error}"
    return checked(
        replace(episode, observations=Columns(columns), actions=actions, rewards=rewards), episode.number
    )
