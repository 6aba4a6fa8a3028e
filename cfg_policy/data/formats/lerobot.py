"""LeRobot v2.0, v2.1 and v3.0. The files and their rows are trusted before the totals in meta/."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet
from tqdm import tqdm

from cfg_policy.data.columns import Column, Columns, InMemory, Source, reading
from cfg_policy.data.episodes import REWARD, SUCCESS, TASK, Demos, Episode, listed
from cfg_policy.data.formats.parquet import open_parquet
from cfg_policy.data.formats.video import Clip, VideoFile
from cfg_policy.errors import CfgPolicyError
from cfg_policy.spec import ACTION

VERSIONS = ("v2.0", "v2.1", "v3.0")
Row = dict[str, Any]


def read_lerobot(root: Path) -> Demos:
    with reading(file := root / "meta/info.json"):
        info = json.loads(file.read_bytes())
        if (version := info.get("codebase_version")) not in VERSIONS:
            raise CfgPolicyError(f"{file} has the format version {version}. We read {', '.join(VERSIONS)}.")
        features, rate = info["features"], float(info.get("fps") or 0) or None
        tables = _matching(root, info["data_path"])
        videos = _matching(root, info["video_path"]) if info.get("video_path") else {}
        declared = [key for key, feature in features.items() if feature.get("dtype") in ("video", "image")]
        filmed = {
            key: features[key].get("info") or {} for key in declared if features[key]["dtype"] == "video"
        }
        depths = [
            key
            for key, about in filmed.items()
            if about.get("is_depth_map") or about.get("video.is_depth_map")
        ]
        cameras = [key for key in filmed if key not in depths]
        names = {
            key: _names(feature.get("names")) for key, feature in features.items() if key not in declared
        }
    joined = version == "v3.0"
    described = {row["episode_index"]: row for row in _meta_rows(root, "episodes", "episode_index")}
    tasks = {row["task_index"]: _task_text(row) for row in _meta_rows(root, "tasks", "task_index")}
    films: dict[tuple, VideoFile] = {
        (fields.get("key"), fields.get("chunk") if joined else None, fields.get("number")): VideoFile(path)
        for path, fields in videos.items()
    }

    demos = Demos([], {k: v for k, v in names.items() if v}, rate and 1 / rate, f"LeRobot {version}")
    for number, columns in sorted(_episodes(root, tables, described if joined else None, demos).items()):
        about, rows = described.get(number, {}), len(next(iter(columns.values())))
        frames = columns["frame_index"][:].ravel() if "frame_index" in columns else np.arange(rows)
        for key in cameras:
            place = [about.get(f"videos/{key}/{part}_index") for part in ("chunk", "file")]
            span = (
                about.get(f"videos/{key}/from_timestamp", 0),
                about.get(f"videos/{key}/to_timestamp", math.inf),
            )
            columns.pop(key, None)  # some recorders also keep a column of paths
            if film := films.get((key, *place) if joined else (key, None, number)):
                columns[key] = Column(Clip(film, span, frames, rate), np.arange(rows))
        if "next.reward" in columns:
            columns[REWARD] = columns.pop("next.reward")
        labels: Row = {SUCCESS: bool(columns["next.success"][:].any())} if "next.success" in columns else {}
        indices = columns["task_index"][:].ravel().tolist() if "task_index" in columns else [None] * rows
        texts = [tasks.get(index, next(iter(about.get("tasks") or ()), None)) for index in indices]
        if None not in texts and len(set(texts)) == 1:
            labels[TASK] = texts[0]
        elif None not in texts:
            columns[TASK] = Column(InMemory(np.array(texts)), np.arange(rows))
        demos.episodes.append(Episode(Columns(columns), None, None, labels, number=number))

    keys = demos.observation_keys
    if sensors := {key for key in keys if key.startswith("observation")}:
        demos.extras = frozenset(keys) - sensors - {*declared, ACTION, "actions"}
    demos.extras |= {TASK}
    for key in (key for key in declared if key not in keys):
        has_files = any(key in (fields.get("key"), None) for fields in videos.values())
        cause = "is depth video, which we cannot decode" if key in depths else "has no files"
        cause = "meta/episodes does not say where its frames are" if has_files and key in cameras else cause
        demos.notes.append(f"The camera '{key}' is declared in {file}, but {cause}. It is left out.")
    if lost := sorted(described.keys() - {episode.number for episode in demos} - demos.broken.keys()):
        demos.notes.append(f"The data files of episodes {listed(lost)} are missing from {root}.")
    return demos


def _matching(root: Path, template: str) -> dict[Path, dict[str, Any]]:
    """The files that fit a path template, each with its camera's key, its chunk and its number."""
    if template.startswith("/") or ".." in template.split("/"):
        raise CfgPolicyError(f"{root / 'meta/info.json'} has a path that leaves the data set: {template}")
    pieces = re.split(r"\{(\w+)[^}]*\}", template)
    roles = [
        "chunk" if "chunk" in field else "number" if re.search("episode|file|index", field) else "key"
        for field in pieces[1::2]
    ]
    groups = [r"(.+)" if role == "key" else r"(\d+)" for role in roles]
    pattern = "".join(re.escape(text) + group for text, group in zip(pieces[::2], [*groups, ""], strict=True))
    found = {}
    for path in sorted(root.glob(re.sub(r"\*+", "*", "*".join(pieces[::2])))):
        if match := re.fullmatch(pattern, path.relative_to(root).as_posix()):
            found[path] = {r: v if r == "key" else int(v) for r, v in zip(roles, match.groups(), strict=True)}
    return found


def _episodes(
    root: Path, tables: dict[Path, Row], joined: dict[int, Row] | None, demos: Demos
) -> dict[int, dict[str, Column]]:
    """`joined` describes the episodes, where files hold several. Otherwise a damaged file is one episode."""
    episodes: dict[int, dict[str, Column]] = {}
    for path, fields in tqdm(tables.items(), desc="Opening", unit="file", delay=1):
        own = fields.get("number") if joined is None else None
        try:
            length, sources = open_parquet(path, root)
        except CfgPolicyError as error:
            if own is None:
                raise
            demos.broken[own] = str(error)
            continue
        for number, rows in _cut(path, sources, length, own):
            about = (joined or {}).get(number, {})
            home = {"chunk": about.get("data/chunk_index"), "number": about.get("data/file_index")}
            if home != fields and home in tables.values():  # a stale copy
                continue
            if number in episodes:
                raise CfgPolicyError(f"{path} holds episode {number} a second time. Remove the stale copy.")
            episodes[number] = {key: Column(source, rows) for key, source in sources.items()}
    return episodes


def _cut(
    path: Path, sources: dict[str, Source], length: int, number: int | None
) -> Iterator[tuple[int, np.ndarray]]:
    """Each episode's number and rows. The file's name beats the column, which merging leaves stale."""
    rows = np.arange(length)
    if length and number is not None:
        yield number, rows
    elif length:
        with reading(path):
            owners = Column(sources["episode_index"], rows)[:].ravel()
        for part in np.split(rows, np.flatnonzero(np.diff(owners)) + 1):
            yield int(owners[part[0]]), part


def _meta_rows(root: Path, name: str, index: str) -> Iterator[Row]:
    """From meta/<name>.jsonl, meta/<name>.parquet or the parquet files under meta/<name>."""
    meta = root / "meta"
    for file in [
        *meta.glob(f"{name}.jsonl"),
        *meta.glob(f"{name}.parquet"),
        *meta.glob(f"{name}/**/[!.]*.parquet"),
    ]:
        with reading(file):
            if file.suffix == ".jsonl":
                rows = [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
            else:
                wanted = [
                    key for key in pyarrow.parquet.read_schema(file).names if not key.startswith("stats/")
                ]
                rows = pyarrow.parquet.read_table(file, columns=wanted, partitioning=None).to_pylist()
        yield from (row for row in rows if index in row)


def _task_text(row: Row) -> str | None:
    return next((row[key] for key in (TASK, "__index_level_0__") if isinstance(row.get(key), str)), None)


def _names(declared: Any) -> list[str]:
    """From a list, {'motors': [...]}, {'name': place} or a nesting of those."""
    if isinstance(declared, dict):
        placed = all(isinstance(place, int) for place in declared.values())
        declared = sorted(declared, key=declared.__getitem__) if placed else list(declared.values())
    if isinstance(declared, list):
        return [name for part in declared for name in _names(part)]
    return [declared] if isinstance(declared, str) else []
