"""HDF5 in robomimic's layout, which Isaac Lab and LIBERO share: data/demo_N/{actions, obs/<key>}."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from cfg_policy.data.columns import Column, Columns, Source, check_size, in_blocks, reading
from cfg_policy.data.episodes import REWARD, SUCCESS, TASK, Demos, Episode
from cfg_policy.errors import CfgPolicyError
from cfg_policy.spec import ACTION

RENAMED = {"actions": ACTION, "rewards": REWARD}


class Dataset(Source):
    def __init__(self, path: Path, file: h5py.File, name: str, length: int) -> None:
        self.path, self.file, self.name, self.length = path, file, name, length

    def check(self) -> None:
        where = f"{self.name} in {self.path}"
        with reading(self.path, f" ({self.name})"):
            dataset = self.file[self.name]
            check_size(where, dataset.shape, dataset.dtype.itemsize)
            if dataset.shape[:1] != (self.length,):
                raise CfgPolicyError(
                    f"{where} has shape {dataset.shape}, but its episode has {self.length} steps."
                )
            if dataset.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED and not _is_written(dataset):
                raise CfgPolicyError(f"{where} was never fully written, so it would read as zeros.")

    def blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        self.check()
        with reading(self.path, f" ({self.name})"):
            dataset = self.file[self.name]
            values = dataset.asstr("utf-8") if h5py.check_string_dtype(dataset.dtype) else dataset
            for part in in_blocks(rows, dataset.nbytes // self.length):
                yield values[part[0] : part[-1] + 1][part - part[0]]

    def identity(self) -> tuple[object, Iterable[Path]]:
        return self.name, [self.path]


def _is_written(dataset: h5py.Dataset) -> bool:
    if not dataset.chunks:
        return dataset.is_virtual or not dataset.size
    return dataset.id.get_num_chunks() >= np.ceil(np.divide(dataset.shape, dataset.chunks)).prod()


def read_robomimic(paths: list[Path]) -> Demos:
    """Several files, as of a LIBERO suite, are one set whose episodes are numbered on."""
    demos, periods = Demos([], format="robomimic HDF5"), set()
    for path in paths:
        with reading(path):
            file = h5py.File(path, "r", locking=False)
            names = [name for name in file.get("data", ()) if re.fullmatch(r"\D*\d+", name)]
            if not names:
                raise CfgPolicyError(f"{path} has no groups data/demo_N. It holds {list(file)}.")
            data, numbers = file["data"], {}
            for name in sorted(names, key=_number):
                numbers[name] = _number(name) if len(paths) == 1 else len(demos)
                _add_episode(demos, path, data[name], numbers[name])
            for split, members in file.get("mask", {}).items():
                chosen = [numbers[name] for name in members[()].astype(str) if name in numbers]
                demos.splits.setdefault(split, []).extend(chosen)
            periods.add(_period(_attribute(data, "env_args")))
    if len(periods - {None}) > 1:
        raise CfgPolicyError(f"The files in {paths[0].parent} have different control periods: {periods}.")
    demos.control_period = next(iter(periods - {None}), None)
    return demos


def _number(name: str) -> int:
    return int(re.sub(r"\D", "", name))


def _datasets(group: h5py.Group, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key in group:
        if group.get(key, getclass=True) is h5py.Group:
            yield from _datasets(group[key], f"{prefix}{key}/")
        else:
            yield prefix + key, f"{group.name}/{key}"


def _add_episode(demos: Demos, path: Path, group: h5py.Group, number: int) -> None:
    everything = dict(_datasets(group))
    seen = {key.removeprefix("obs/"): name for key, name in everything.items() if key.startswith("obs/")}
    seen = {f"obs/{key}" if key in (ACTION, REWARD, *RENAMED) else key: name for key, name in seen.items()}
    if "obs" in everything:  # Isaac Lab may join all terms into one array
        seen["state"] = everything.pop("obs")
    others = {RENAMED.get(key, key): name for key, name in everything.items() if not key.startswith("obs/")}
    demos.extras |= others.keys() - seen.keys() - {ACTION}
    names = seen | {key: name for key, name in others.items() if key not in seen}
    measured = names.get(ACTION) or next(iter(names.values()), None)
    shape = group.file[measured].shape if measured else ()
    check_size(f"{measured} in {path}", shape, 1)
    if not shape or not shape[0]:
        demos.notes.append(f"{group.name} in {path} has no steps. It is left out.")
        return
    rows, file = np.arange(shape[0]), group.file
    columns = {key: Column(Dataset(path, file, name, len(rows)), rows) for key, name in names.items()}
    labels: dict[str, Any] = {SUCCESS: bool(group.attrs[SUCCESS])} if SUCCESS in group.attrs else {}
    problem = _attribute(group.parent, "problem_info")
    if task := _attribute(group, "ep_meta").get("lang") or problem.get("language_instruction"):
        labels[TASK] = "".join(task).strip('"')
    demos.episodes.append(Episode(Columns(columns), None, None, labels, number=number))


def _attribute(group: h5py.Group, name: str) -> dict[str, Any]:
    """A JSON attribute. They are optional, so one that is absent or unreadable says nothing."""
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(group.attrs[name]))
    return {}


def _period(env: dict[str, Any]) -> float | None:
    if rate := (env.get("env_kwargs") or {}).get("control_freq"):
        return 1 / rate
    simulation = env.get("sim_args") or {}
    return simulation.get("dt", 0) * simulation.get("decimation", 1) or None
