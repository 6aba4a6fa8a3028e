"""Minari, through its own package. An episode's last observation has no action, and is left out."""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import minari
import numpy as np
from tqdm import tqdm

from cfg_policy.data.columns import (
    KEPT_STEP_BYTES,
    Column,
    Columns,
    InMemory,
    Source,
    check_size,
    reading,
    refuse_pointer,
)
from cfg_policy.data.episodes import REWARD, SUCCESS, Demos, Episode
from cfg_policy.errors import CfgPolicyError
from cfg_policy.spec import ACTION, flatten


class MinariSet:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with reading(file := folder / "metadata.json"):
            about = json.loads(file.read_bytes())
            # Without them, Minari would import and run whatever environment the file names.
            if not {"observation_space", "action_space"} <= about.keys():
                raise CfgPolicyError(f"{file} does not describe its spaces, as Minari data must.")
            if (version := about.get("minari_version")) not in minari.supported_dataset_versions:
                raise CfgPolicyError(f"{file} has the format version {version}, which minari cannot read.")
            check_size(file, (about.get("total_episodes", 0),), 1)
            self.dataset = minari.MinariDataset(folder)

    @cached_property
    def files(self) -> list[Path]:
        return sorted(self.folder.rglob("*.*"))


@lru_cache(maxsize=1)
def _read(source: MinariSet, number: int) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """One episode's columns and labels."""
    home = next(
        (path for name in ("main_data.hdf5", str(number)) if (path := source.folder / name).exists()), None
    )
    for file in home.glob("*") if home else ():
        refuse_pointer(file)
    with reading(home or source.folder, f" (episode {number})"):
        episode = source.dataset[number]
        steps = len(episode.rewards)
        seen = {key or "state": values[:steps] for key, values in _flat(episode.observations).items()}
        seen = {f"obs/{key}" if key in (ACTION, REWARD) else key: values for key, values in seen.items()}
        actions = np.concatenate(
            [part.reshape(steps, -1) for part in _flat(episode.actions).values()], axis=1
        )
        said = [episode.infos[key] for key in ("is_success", SUCCESS) if key in (episode.infos or {})]
    labels = {SUCCESS: bool(np.any(said[0]))} if said else {}
    return seen | {ACTION: actions, REWARD: np.asarray(episode.rewards)}, labels


def _flat(values: Any) -> dict[str, np.ndarray]:
    def nested(value: Any) -> Any:
        parts = dict(enumerate(value)) if isinstance(value, tuple) else value
        return {key: nested(part) for key, part in parts.items()} if isinstance(parts, dict) else parts

    return {key: np.asarray(part) for key, part in flatten(nested(values)).items()}


class Key(Source):
    def __init__(self, source: MinariSet, number: int, key: str) -> None:
        self.source, self.number, self.key = source, number, key

    def blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return InMemory(_read(self.source, self.number)[0][self.key]).blocks(rows)

    def identity(self) -> tuple[object, Iterable[Path]]:
        own = sorted(self.source.folder.glob(f"{self.number}/*"))
        return (self.number, self.key), own or self.source.files


def read_minari(folder: Path) -> Demos:
    source, episodes = MinariSet(folder), []
    for number in tqdm(range(source.dataset.total_episodes), desc="Opening", unit="episode", delay=1):
        arrays, labels = _read(source, number)
        rows = np.arange(len(arrays[ACTION]))
        columns = {
            key: Column(InMemory(v) if v[:1].nbytes <= KEPT_STEP_BYTES else Key(source, number, key), rows)
            for key, v in arrays.items()
        }
        episodes.append(Episode(Columns(columns), None, None, labels, number=number))
    return Demos(episodes, format="Minari")
