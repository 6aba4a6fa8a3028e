import json

import numpy as np
import pytest
from PIL import Image
from recorders import painted
from toys import TINY_FLAGS, untrained

from cfg_policy import Episode, write_demos


def healthy():
    def episode(number):
        t = np.arange(60)
        actions = np.stack([np.sin(t / 9 + number), np.cos(t / 7)], 1)
        seen = {"joints": 0.9 * actions, "top": np.stack([painted(row) for row in t]), "timestamp": t * 0.1}
        return Episode(seen, actions)

    return [episode(number) for number in range(3)]


def spoil(key, rows, value):
    def change(episodes):
        for name in key.split():
            values = episodes[1].actions if name == "action" else episodes[1].observations[name]
            values[rows] = value(values)

    return change


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda _: None, None),
        (spoil("joints", 17, lambda _: np.nan), "'joints' holds a NaN or an infinity in episode 1, step 17."),
        (
            lambda episodes: [e.actions[:, 1].fill(0.7) for e in episodes],
            "'action' is constant in column knee.",
        ),
        (spoil("top", slice(5, 8), lambda _: 3), "The camera 'top' is black in episode 1 (3 of 60 frames)."),
        (
            spoil("top", slice(20, 35), lambda v: v[20]),
            "The camera 'top' is frozen for 10 steps or more in episode 1.",
        ),
        (
            spoil("action joints top", slice(10, 40), lambda v: v[10]),
            "of 20 steps or more, in episode 1 from step 10.",
        ),
        (
            spoil("timestamp", slice(30, None), lambda v: v[30:] + 1),
            "gaps, or do not rise, in episode 1, step 30.",
        ),
        (lambda episodes: episodes.append(episodes[0]), "1 of the episodes repeat"),
    ],
)
def test_each_fault_gets_its_warning_and_no_other(command, tmp_path, change, warning):
    change(episodes := healthy())
    path = write_demos(tmp_path / "set", episodes, {"action": ["$hip^", "knee"]}, 0.1)
    printed = command("inspect", path, "--json", tmp_path / "found.json", "--out", tmp_path / "sheet.png")
    found = json.loads((tmp_path / "found.json").read_text(), parse_constant=pytest.fail)
    assert [warning in text and text in printed for text in found["warnings"]] == [True] * bool(warning)
    assert (found["format"], found["steps"], found["inputs"]) == (
        "zarr v2",
        60 * len(episodes),
        ["joints", "top"],
    )
    assert found["keys"]["top"]["shape"] == [32, 80, 3] and found["keys"]["joints"]["max"] == pytest.approx(
        [0.9, 0.9], abs=0.01
    )
    assert Image.open(tmp_path / "sheet.png").width == 1400


def test_train_runs_the_checks_first(command, tmp_path):
    spoil("top", 0, lambda _: 0)(episodes := healthy())
    printed = command(
        "train", "--demos", write_demos(tmp_path / "set", episodes), "--out", tmp_path / "run", *TINY_FLAGS
    )
    assert printed.index("'top' is black") < printed.index("Replayed")


def test_a_sensor_that_shares_one_column_with_the_action_or_rests_on_it_is_no_copy():
    t = np.arange(400.0)
    actions = np.stack([np.clip(t, 395, None), t // 50 % 2], 1)
    seen = {
        "joints": np.stack([np.clip(t - 2.5, 395, None), actions[:, 1]], 1),
        "target": actions[:, ::-1].astype(np.float32),
        "observation.last_action": np.zeros((400, 2)),
        "next.joints": np.zeros((400, 2)),
    }
    assert untrained([Episode(seen, actions)]).spec.names == ["joints"]
