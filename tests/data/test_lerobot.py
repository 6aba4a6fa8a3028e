import json
from pathlib import Path

import numpy as np
import pytest
from recorders import lerobot, numbers_in, painted, write_video
from toys import TINY_FLAGS, data_for

from cfg_policy import CfgPolicyError, Controller, open_demos, write_demos

VIDEO = "videos/chunk-000/observation.top/episode_000001.mp4"
TABLE = "data/chunk-000/episode_000001.parquet"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1234\n"


@pytest.mark.parametrize(("version", "codec"), [("v2.0", "h264"), ("v3.0", "h264"), ("v3.0", "hevc")])
def test_every_frame_is_the_one_of_its_row(tmp_path, version, codec):
    lengths = np.random.default_rng(0).integers(1, 20, size=50 if version == "v3.0" else 4)
    demos = open_demos(lerobot(tmp_path, lengths, version, codec=codec))
    assert list(map(len, demos)) == lengths.tolist() and demos.column_names["action"] == ["hip", "knee"]
    assert (demos.control_period, demos[0].labels) == (0.1, {"task": "wave"})
    for episode in demos:
        frames, rows = episode.observations["observation.top"], episode.actions[:, 0].tolist()
        assert numbers_in(frames) == rows and frames.shape == (len(rows), 32, 80, 3)
        assert numbers_in(frames[-1]) == rows[-1] and numbers_in(frames[::-2]) == rows[::-2]


def test_a_set_written_by_lerobot_itself(command, tmp_path):
    path = Path(__file__).parent / "samples/lerobot_v30"
    demos = open_demos(path)
    assert [episode.labels["task"].split()[0] for episode in demos] == ["open", "close", "open"]
    assert demos[1].actions[:, 0].tolist() == [4, 5, 6, 7]
    for camera, tolerance in [("inline", 0), ("filmed", 4)]:
        frames = demos[1].observations[f"observation.images.{camera}"]
        assert frames[:, 5, 5, 0] == pytest.approx([80, 100, 120, 140], abs=tolerance)
    assert "task (label)" in command("train", "--demos", path, "--out", tmp_path / "run", *TINY_FLAGS)
    seen = {key: values[0] for key, values in demos[0].observations.items()}
    controller = Controller(tmp_path / "run", runtime="eager")
    assert controller.act(seen | {"task": "close the drawer"}).shape == (2,)
    with pytest.raises(CfgPolicyError, match=r"'shut it', but training saw only.*text"):
        controller.act(seen | {"task": "shut it"})
    assert open_demos(write_demos(tmp_path / "copy.zarr", demos))[1].labels == demos[1].labels


def test_untidy_columns_stop_nothing(tmp_path):
    def extra(rows):
        ragged = np.array([[1.0] * (row % 3 + 1) for row in rows], dtype=object)
        return {
            "observation.grip": rows % 5 * 0.1,
            "observation.points": ragged,
            "debug": rows * np.nan,
            "next.reward": rows,
            "next.success": rows == 10,
        }

    root = lerobot(tmp_path, extra=extra)
    (root / "meta/tasks.jsonl").write_text(
        '{"task_index": 0, "task": "lève"}\n\n', "utf-8-sig", newline="\r\n"
    )
    demos = open_demos(root)
    assert demos[1].labels == {"success": True, "task": "lève"} and demos[0].rewards.tolist() == [
        0,
        1,
        2,
        3,
        4,
        5,
    ]
    assert data_for(root).policy.spec.names == ["observation.state", "observation.grip", "observation.top"]


def test_other_fields_in_the_templates(tmp_path):
    info = {"data_path": "data/chunk-{chunk_index:03d}/episode_{file_index:06d}.parquet"}
    info["video_path"] = "videos/chunk-{chunk:03d}/{camera_key}/episode_{episode_id:06d}.mp4"
    assert numbers_in(open_demos(lerobot(tmp_path, info=info))[1].observations["observation.top"][0]) == 6


def test_a_camera_at_three_times_the_rate(tmp_path):
    write_video(lerobot(tmp_path) / VIDEO, [painted(number) for number in range(27)], rate=30)
    assert numbers_in(open_demos(tmp_path)[1].observations["observation.top"]) == list(range(0, 27, 3))


def test_missing_files(tmp_path, command, refusal):
    root = lerobot(tmp_path / "set", (6, 9, 7, 5))
    (root / VIDEO).unlink()
    (root / "data/chunk-000/episode_000000.parquet").unlink()
    train = ["train", "--demos", root, "--out", tmp_path / "run", "--overwrite", *TINY_FLAGS]
    assert "'observation.top' is missing from episode 1. Either" in refusal(*train)
    printed = command(*train, "--data.exclude=1")
    assert "data files of episodes 0 are missing" in printed and "2 episodes, 12 steps" in printed
    for film in root.rglob("*.mp4"):
        film.unlink()
    assert "Warning: The camera 'observation.top' is declared" in command(*train)


def cut(path):
    path.write_bytes(path.read_bytes()[:-150])


@pytest.mark.parametrize(
    ("file", "damage", "faststart", "cause"),
    [
        (VIDEO, lambda path: path.write_bytes(path.read_bytes()[:1000]), False, "truncated or damaged"),
        (VIDEO, cut, True, "is truncated: it holds"),
        (VIDEO, lambda path: write_video(path, [painted(0)] * 5), False, "5 frames for an episode of 9"),
        (VIDEO, lambda path: path.write_text(POINTER), False, "Git LFS pointer"),
        (TABLE, cut, False, "truncated or damaged"),
        (TABLE, lambda path: path.write_text(POINTER), False, "Git LFS pointer"),
        (
            "meta/info.json",
            lambda path: path.write_text('{"codebase_version": "v4.2"}'),
            False,
            "version v4.2",
        ),
        ("meta/info.json", cut, False, "truncated or damaged"),
    ],
)
def test_damage_is_named_by_file_and_cause(tmp_path, refusal, file, damage, faststart, cause):
    root = lerobot(tmp_path / "set", faststart=faststart)
    damage(root / file)
    for message in (refusal("train", "--demos", root, "--out", tmp_path / "run"), refusal("inspect", root)):
        assert file in message and cause in message
    if file == VIDEO:
        assert len(data_for(root, inputs=["observation.state"]).windows) == 22


def test_a_template_cannot_leave_the_set(tmp_path):
    with pytest.raises(CfgPolicyError, match="leaves the data set"):
        open_demos(lerobot(tmp_path, info={"data_path": "../{episode_index}.parquet"}))


def test_the_two_real_cr5_sets_are_the_same(real_data):
    old, new = (open_demos(real_data / f"cr5_lerobot_{version}") for version in ("v21", "v30"))
    assert list(map(len, old)) == list(map(len, new)) == [107, 167, 76, 83, 97]
    for before, after in zip(old, new, strict=True):
        assert np.array_equal(before.actions, after.actions) and before.labels == after.labels == {
            "task": "grasp_cube"
        }
        for key in ("observation.state", "timestamp", "observation.images.top"):
            assert all(map(np.array_equal, before.observations[key], after.observations[key]))


def test_the_real_reachy_set(real_data, command, tmp_path):
    path = real_data / "reachy2_lerobot_v20"
    command("inspect", path, "--json", tmp_path / "found.json")
    found = json.loads((tmp_path / "found.json").read_text())
    assert (found["episodes"], found["steps"], found["inputs"]) == (3, 899, ["observation.state"])
    camera, constant = found["warnings"]
    assert "'observation.image' is declared" in camera and "'action' is constant in column 7" in constant


def test_odd_sets_are_inspected_mixed_and_trained_on_without_their_damaged_episode(tmp_path, command):
    def extra(rows):
        return {"events": np.zeros((len(rows), 0)), "note": np.array(["ok", *[None] * (len(rows) - 1)])}

    def features(axis):
        depth = {"dtype": "video", "info": {"is_depth_map": True}}
        return {
            "features": {
                "observation.top": {"dtype": "video", "names": ["h", "w", axis]},
                "observation.far": depth,
            }
        }

    first = lerobot(tmp_path / "a", extra=extra, info=features("channel"))
    second = lerobot(tmp_path / "b", (5, 4), info=features("channels"))
    (second / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": ""}')
    write_video(second / VIDEO.replace("1.mp4", "0.mp4"), [painted(1).repeat(2, 0).repeat(2, 1)] * 5)
    assert "'observation.far' is declared" in command("inspect", first)
    cut(second / TABLE)
    printed = command(
        "train", "--demos", first, second, "--data.exclude=1", "--out", tmp_path / "run", *TINY_FLAGS
    )
    assert "18 steps. Inputs: observation.state (vector), observation.top (image), task (label)" in printed
