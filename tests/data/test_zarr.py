import json

import numpy as np
import pytest
import zarr
from toys import data_for, noisy, ramps

from cfg_policy import CfgPolicyError, Episode, open_demos, write_demos
from cfg_policy.data import zarr_writer
from cfg_policy.data.formats import zarr_store


def foreign_store(path, version=3, ends=(4, 10), **arrays):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    rows = np.arange(1.0, 21).reshape(10, 2)
    for key, values in ({"state": rows, "action": -rows} | arrays).items():
        root.create_array(f"data/{key}", data=values, chunks=(4, *values.shape[1:]))
    root.create_array("meta/episode_ends", data=np.array(ends))
    return path


@pytest.mark.parametrize("version", [2, 3])
def test_reads_what_zarr_wrote(tmp_path, version):
    demos = open_demos(foreign_store(tmp_path, version))
    assert [len(episode) for episode in demos] == [4, 6]
    assert demos[1].observations["state"][0].tolist() == [9, 10] and demos[1].actions[-1].tolist() == [
        -19,
        -20,
    ]


@pytest.mark.parametrize("in_pieces", [False, True])
def test_all_of_an_episode_survives_a_round_trip(tmp_path, monkeypatch, in_pieces):
    if in_pieces:
        monkeypatch.setattr(zarr_writer, "BUFFER_BYTES", 1)
        monkeypatch.setattr(zarr_store, "WHOLE_BYTES", 1)
    frames = np.zeros((3, 16, 16, 3), np.uint8)

    def episodes():
        for number, task in enumerate(["go", "va à gauche, très vite"]):
            frames[:] = number  # a recorder that reuses its buffer
            observations = {"arm": {"wrist": frames}, "task": [task] * 3}
            yield Episode(observations, np.zeros(3), [0, 0, number], {"success": bool(number), "site": task})

    first, second = open_demos(write_demos(tmp_path / "a b.zarr", episodes()))
    assert first.observations["arm/wrist"].dtype == np.uint8
    assert (first.observations["arm/wrist"] == 0).all() and (second.observations["arm/wrist"] == 1).all()
    assert second.observations["task"].tolist() == ["va à gauche, très vite"] * 3
    assert second.actions.shape == (3, 1) and second.rewards.tolist() == [0, 0, 1]
    assert first.labels == {"success": False, "site": "go"}


def test_nothing_is_overwritten_unless_asked_and_a_failed_write_costs_nothing(store, tmp_path):
    with pytest.raises(CfgPolicyError, match="already exists"):
        write_demos(store, ramps([2]))
    with pytest.raises(CfgPolicyError, match="not a set of demonstrations"):
        write_demos(tmp_path, ramps([2]), overwrite=True)
    with pytest.raises(CfgPolicyError, match=r"\(3,\) in episode 4"):
        write_demos(store, noisy() + noisy(state=(3,)), overwrite=True)
    assert len(open_demos(store)) == 4 and list(tmp_path.iterdir()) == [store]
    assert len(open_demos(write_demos(store, open_demos(store)[1:], overwrite=True))) == 3


def test_fractions_are_never_cut_to_fit_an_earlier_episode(tmp_path):
    with pytest.raises(CfgPolicyError, match=r"float64.*in episode 1, but int64"):
        write_demos(tmp_path, [Episode({"x": [0]}, [0.0]), Episode({"x": [0.5]}, [0.0])])


@pytest.mark.parametrize(
    ("ends", "cause"),
    [
        ((4, 12), r"calls for 12 rows.*\(10, 2\)"),
        ((4, 8), "calls for 8 rows"),
        ((6, 4, 10), "episode 1 starts at row 6 and ends at 4"),
        ((4, 4, 10), "must rise"),
        ((4.5, 10), "whole number"),
    ],
)
def test_inconsistent_episode_ends(tmp_path, ends, cause):
    with pytest.raises(CfgPolicyError, match=f"episode_ends.*{cause}"):
        open_demos(foreign_store(tmp_path, ends=ends))


def test_a_wrong_path_creates_nothing(store, tmp_path):
    with pytest.raises(CfgPolicyError, match="does not exist"):
        open_demos(tmp_path / "typo.zarr")
    with pytest.raises(CfgPolicyError, match=r"Did you mean .*demos\.zarr"):
        open_demos(tmp_path)
    assert list(tmp_path.iterdir()) == [store]


def test_a_lost_or_damaged_chunk_stops_only_a_run_that_uses_it(tmp_path):
    foreign_store(tmp_path, 2, lost=np.ones((10, 2)), damaged=np.ones((10, 2)), short=np.ones((9, 2)))
    (tmp_path / "data/lost/1.0").unlink()
    (tmp_path / "data/damaged/1.0").write_bytes(b"oops")
    assert len(data_for(tmp_path, inputs=["state"]).windows) == 10
    causes = {
        "lost": "rows 4 to 7.*fill_missing_chunks",
        "damaged": "Cannot read.*damaged",
        "short": "10 rows",
    }
    for key, cause in causes.items():
        with pytest.raises(CfgPolicyError, match=cause):
            data_for(tmp_path, inputs=[key])
    assert (
        open_demos(tmp_path, fill_missing_chunks=True)[1].observations["lost"][:, 0].tolist()
        == [0] * 4 + [1] * 2
    )


@pytest.mark.parametrize("codec", [{"filters": [{"id": "pickle"}]}, {"compressor": {"id": "pickle"}}])
def test_a_pickled_array_is_never_decoded(store, codec):
    description = store / "data/action/.zarray"
    description.write_text(json.dumps(json.loads(description.read_text()) | codec))
    with pytest.raises(CfgPolicyError, match=r"No Zarr data type.*pickle"):
        open_demos(store)


def test_the_real_push_t_demonstrations(pusht_demos):
    demos = open_demos(pusht_demos)
    assert (len(demos), sum(map(len, demos))) == (206, 25_650)
    frames = data_for(demos[:2], inputs=["img"]).windows.values["img"]
    np.testing.assert_array_equal(frames[: len(demos[0])], demos[0].observations["img"])
    assert frames.itemsize == 1
