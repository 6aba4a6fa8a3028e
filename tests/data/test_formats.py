import json
import shutil

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import zarr
from imagecodecs.numcodecs import Jpegxl, register_codecs
from minari.data_collector import EpisodeBuffer
from recorders import numbers_in, painted, robomimic
from toys import TINY_FLAGS, data_for

from cfg_policy import CfgPolicyError, Episode, PolicySettings, open_demos, write_demos
from cfg_policy.data.views import open_sets
from cfg_policy.settings import View


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_hdf5_demos_are_in_numeric_order_and_only_sensors_are_inputs(tmp_path, command):
    (tmp_path / "set").mkdir()
    path, before = robomimic(tmp_path / "set/demo.hdf5"), contents(tmp_path / "set")
    demos = open_demos(path)
    assert [numbers_in(episode.observations["wrist"][0]) for episode in demos] == list(range(0, 96, 8))
    assert (demos.control_period, demos.splits, demos[0].labels) == (
        0.05,
        {"valid": [1, 10]},
        {"success": False},
    )
    assert data_for(path).policy.spec.names == ["arm/joints", "policy[0:2,5:6]", "wrist"]
    assert data_for(path, inputs=["command"]).policy.spec.names == ["command"]
    printed = command(
        "train", "--demos", path, "--out", tmp_path / "run", "--data.exclude=valid", *TINY_FLAGS
    )
    assert (
        "10 episodes" in printed and "command (copies the action), policy[2:5] (copies the action)" in printed
    )
    assert contents(tmp_path / "set") == before


def test_a_folder_of_libero_files_is_one_set_with_tasks(tmp_path):
    for name in ("lift", "push"):
        with h5py.File(robomimic(tmp_path / f"{name}.hdf5", demos=2), "a") as file:
            file["data"].attrs["problem_info"] = json.dumps({"language_instruction": f'"{name} it"'})
    assert [(e.number, e.labels["task"]) for e in open_demos(tmp_path)] == list(
        enumerate(["lift it"] * 2 + ["push it"] * 2)
    )


@pytest.mark.parametrize(
    ("key", "shape", "cause"),
    [
        ("actions", None, "has no actions in episode 1"),
        ("actions", (10**12, 3), "declares the size"),
        ("obs/wrist", (8, 10**5, 10**5, 3), "declares the size"),
        ("obs/wrist", (8, 32, 80, 3), "never fully written"),
        ("obs/wrist", (7, 32, 80, 3), "its episode has 8 steps"),
    ],
)
def test_damaged_hdf5(tmp_path, refusal, key, shape, cause):
    with h5py.File(path := robomimic(tmp_path / "demo.hdf5"), "a") as file:
        del file[f"data/demo_1/{key}"]
        if shape:
            file.create_dataset(f"data/demo_1/{key}", shape, np.uint8, chunks=True)
    message = refusal("train", "--demos", path, "--out", tmp_path / "run")
    assert cause in message and "demo.hdf5" in message


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "truncated"), ("version https://git-lfs.github.com", "LFS")]
)
def test_a_file_that_is_not_whole(tmp_path, text, cause):
    path = robomimic(tmp_path / "demo.hdf5")
    path.write_bytes(text.encode() if text else path.read_bytes()[:5000])
    with pytest.raises(CfgPolicyError, match=f"demo.hdf5.*{cause}"):
        open_demos(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_minari(tmp_path, monkeypatch, storage):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    box, camera = gym.spaces.Box(-99, 99, (2,)), gym.spaces.Box(0, 255, (32, 80, 3), np.uint8)
    buffers = []
    for number, steps in enumerate((3, 5)):
        rows = 10 * number + np.arange(steps + 1)
        state = np.stack([rows, rows], 1).astype(np.float32)
        seen = {"arm": {"joints": state}, "top": np.stack([painted(row) for row in rows])}
        ends = [False] * steps
        buffers.append(
            EpisodeBuffer(
                number,
                observations=seen,
                actions=-state[:-1],
                rewards=[1.0] * steps,
                terminations=ends,
                truncations=ends,
            )
        )
    space = gym.spaces.Dict({"arm": gym.spaces.Dict({"joints": box}), "top": camera})
    minari.create_dataset_from_buffers(
        "toy-v0", buffers, observation_space=space, action_space=box, data_format=storage
    )
    before = contents(tmp_path)
    _, episode = open_demos(tmp_path / "toy-v0")
    assert episode.actions[:, 0].tolist() == [-10, -11, -12, -13, -14] and episode.rewards.tolist() == [1] * 5
    assert (
        numbers_in(episode.observations["top"])
        == episode.observations["arm/joints"][:, 0].tolist()
        == [10, 11, 12, 13, 14]
    )
    assert data_for(tmp_path / "toy-v0").policy.spec.names == ["arm/joints", "top"]
    assert contents(tmp_path) == before

    file = tmp_path / "toy-v0/data/metadata.json"
    about = json.loads(file.read_text())
    for changed, cause in [
        (about | {"minari_version": "9.9"}, "version 9.9"),
        ({"env_spec": "{}"}, "its spaces"),
    ]:
        file.write_text(json.dumps(changed))
        with pytest.raises(CfgPolicyError, match=f"metadata.json.*{cause}"):
            open_demos(tmp_path / "toy-v0")


@pytest.mark.parametrize("top_folder", [False, True])
def test_a_umi_zip_with_jpeg_xl_frames_and_poses_for_actions(tmp_path, command, top_folder):
    register_codecs(verbose=False)
    root = zarr.open_group(tmp_path / "umi/set.zarr", mode="w", zarr_format=2)
    pose = np.arange(1.0, 31).reshape(10, 3)
    for key, values in {
        "data/robot0_eef_pos": pose,
        "data/robot0_eef_rot_axis_angle": np.sin(pose),
        "data/robot0_gripper_width": np.cos(pose[:, :1]),
        "data/robot0_demo_end_pose": pose**2,
        "meta/episode_ends": np.array([4, 10]),
    }.items():
        root.create_array(key, data=values)
    frames = np.stack([painted(row) for row in range(10)])
    root.create_array(
        "data/camera0_rgb", data=frames, chunks=(1, 32, 80, 3), compressors=Jpegxl(level=99, numthreads=1)
    )
    path = shutil.make_archive(
        tmp_path / "set.zarr", "zip", tmp_path / ("umi" if top_folder else "umi/set.zarr")
    )
    episode = open_demos(path)[0]
    assert numbers_in(episode.observations["camera0_rgb"]) == [0, 1, 2, 3]
    assert episode.actions.shape == (4, 7) and episode.actions[:, 0].tolist() == [4, 7, 10, 10]
    train = ["train", "--demos", path, "--out", tmp_path / "run", "--overwrite", *TINY_FLAGS]
    assert (
        "robot0_eef_pos (vector), robot0_eef_rot_axis_angle (vector), robot0_gripper_width (vector)\n"
        in command(*train)
    )
    printed = command(*train, "--data.action=[robot0_eef_pos]", "--data.action_offset=1")
    assert "8 steps. Inputs: camera0_rgb (image), robot0_eef_pos (vector)" in printed


@pytest.mark.parametrize("key", ["action", "state"])
@pytest.mark.parametrize("shape", [[10**13, 2], [80, 10**12]])
def test_a_store_that_declares_an_absurd_size(store, refusal, tmp_path, key, shape):
    description = store / f"data/{key}/.zarray"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"shape": shape}))
    message = refusal("train", "--demos", store, "--out", tmp_path / "run", "--fill_missing_chunks=true")
    assert f"data/{key} declares the size" in message


def test_an_unknown_codec_stops_only_a_run_that_uses_it(store):
    shutil.copytree(store / "data/state", store / "data/odd")
    description = store / "data/odd/.zarray"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"compressor": {"id": "mine"}}))
    assert len(data_for(store, inputs=["state"]).windows) == 80
    with pytest.raises(CfgPolicyError, match=r"data/odd.*mine"):
        data_for(store, inputs=["odd"])


@pytest.mark.parametrize("view", [View(action_offset=1), View(stride=2), View(action=["actions"])])
def test_isaac_labs_extras_stay_out_under_any_view(tmp_path, view):
    with h5py.File(path := robomimic(tmp_path / "demo.hdf5", demos=2), "a") as file:
        for demo in file["data"].values():
            demo["obs/datagen_info/target_eef_pose/arm"] = np.ones((8, 4, 4))
        del file["data/demo_1/rewards"]
        file["data/demo_1/rewards"] = np.zeros(7)
    demos = open_sets([(path, view)], PolicySettings(action_kind="delta"), False)
    assert (
        data_for(demos).policy.spec.names == ["arm/joints", "policy[0:2,5:6]", "wrist"]
        and demos[1].actions.all()
    )
    with pytest.raises(CfgPolicyError, match="rewards of episode 1"):
        data_for(demos, quality="return")


def test_observations_joined_into_one_array(tmp_path):
    with h5py.File(tmp_path / "demo.hdf5", "w") as file:
        file["data/demo_0/obs"], file["data/demo_0/actions"] = np.eye(5), np.ones((5, 2))
    (tmp_path / "metadata.json").write_text("{}")
    assert data_for(tmp_path).policy.spec.names == ["state"]


def test_a_lost_reward_chunk_stops_only_a_run_that_uses_rewards(tmp_path):
    path = write_demos(tmp_path / "set", [Episode({"x": np.eye(2)}, np.ones(2), [0, r]) for r in range(3)])
    (path / "data/reward/0").unlink()
    assert len(data_for(path).windows) == 6
    with pytest.raises(CfgPolicyError, match=r"reward/0 is absent.*fill_missing_chunks"):
        data_for(path, quality="return")
