"""Writes small sets in other people's formats."""

import json
from fractions import Fraction

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BITS = 10


def painted(number):
    """A frame that shows its number in stripes, which survive compression."""
    bits = (number >> np.arange(BITS) & 1).astype(np.uint8) * 200 + 20
    return np.broadcast_to(bits.repeat(8)[None, :, None], (32, 8 * BITS, 3)).copy()


def numbers_in(frames):
    return ((np.asarray(frames)[..., 16, 4::8, 0] > 120) << np.arange(BITS)).sum(-1).tolist()


def write_video(path, frames, rate=10, faststart=False, codec="h264"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options={"movflags": "faststart"} if faststart else {}) as file:
        options = {"x265-params": "log-level=none:keyint=12"} if codec == "hevc" else {"g": "12", "bf": "3"}
        stream = file.add_stream(codec, rate=Fraction(rate), options=options)
        stream.height, stream.width = frames[0].shape[:2]
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())


def write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        pa.table({key: pa.array(np.asarray(values).tolist()) for key, values in columns.items()}), path
    )


def lerobot(root, lengths=(6, 9, 7), version="v2.1", extra=None, info=None, **video):
    """Row r, over all episodes, has the action (r, -r) and shows r in the camera 'observation.top'."""
    ends = np.cumsum(lengths)
    tables = []
    for number, (end, length) in enumerate(zip(ends, lengths, strict=True)):
        rows = np.arange(end - length, end)
        tables.append(
            {
                "action": np.stack([rows, -rows], 1) * 1.0,
                "observation.state": np.stack([np.sin(rows), np.cos(rows)], 1),
                "timestamp": np.arange(length) * 0.103,
                "frame_index": np.arange(length),
                "episode_index": np.full(length, number),
                "task_index": np.zeros(length, int),
            }
            | (extra(rows) if extra else {})
        )
    (root / "meta").mkdir(parents=True)
    if version == "v3.0":
        paths = (
            "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
            "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        )
        write_table(
            root / "data/chunk-000/file-000.parquet",
            {key: np.concatenate([t[key] for t in tables]) for key in tables[0]},
        )
        write_video(
            root / "videos/observation.top/chunk-000/file-000.mp4",
            [painted(r) for r in range(ends[-1])],
            **video,
        )
        place = {
            "chunk_index": 0 * ends,
            "file_index": 0 * ends,
            "from_timestamp": np.float32((ends - lengths) / 10),
            "to_timestamp": np.float32(ends / 10),
        }
        about = {"episode_index": range(len(ends))} | {
            f"videos/observation.top/{key}": values for key, values in place.items()
        }
        write_table(root / "meta/episodes/chunk-000/file-000.parquet", about)
        write_table(root / "meta/tasks.parquet", {"task_index": [0], "__index_level_0__": ["wave"]})
    else:
        paths = (
            "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
            "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        )
        for number, table in enumerate(tables):
            write_table(root / paths[0].format(episode_chunk=0, episode_index=number), table)
            film = root / paths[1].format(episode_chunk=0, episode_index=number, video_key="observation.top")
            write_video(film, [painted(int(row)) for row in table["action"][:, 0]], **video)
        (root / "meta/episodes.jsonl").write_text(
            "".join(json.dumps({"episode_index": n}) + "\n" for n in range(len(ends)))
        )
        (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "wave"}\n')
    features = {
        "action": {"dtype": "float32", "shape": [2], "names": {"motors": ["hip", "knee"]}},
        "observation.top": {"dtype": "video", "shape": [3, 480, 640]},
    }
    described = {
        "codebase_version": version,
        "fps": 10,
        "total_episodes": 99,
        "total_frames": 10**15,
        "features": features,
    }
    (root / "meta/info.json").write_text(
        json.dumps(described | {"data_path": paths[0], "video_path": paths[1]} | (info or {}))
    )
    return root


def robomimic(path, demos=12, steps=8):
    """As Isaac Lab writes it: nested observations, with the previous action among them twice."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(demos):
            demo, actions = (
                file.create_group(f"data/demo_{number}"),
                rng.normal(size=(steps, 3)) + 10 * number,
            )
            previous = np.concatenate([np.zeros((1, 3)), actions[:-1]]).astype(np.float32)
            demo["actions"], demo["rewards"], demo["dones"] = actions, np.arange(steps), np.zeros(steps)
            demo["states"], demo["next_obs/arm/joints"], demo["initial_state/pose"] = (
                *rng.normal(size=(2, steps, 2)),
                np.zeros((1, 7)),
            )
            demo["obs/arm/joints"], demo["obs/actions"], demo["obs/command"] = (
                rng.normal(size=(steps, 2)),
                previous,
                previous,
            )
            demo["obs/policy"] = np.concatenate(
                [rng.normal(size=(steps, 2)), previous, rng.normal(size=(steps, 1))], 1
            )
            demo.create_dataset(
                "obs/wrist", data=[painted(number * steps + t) for t in range(steps)], compression="gzip"
            )
            demo.attrs["success"] = number > 0
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": 20}})
        file["mask/valid"] = np.array([b"demo_1", b"demo_10"])
    return path
