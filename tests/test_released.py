"""What users stored with each released format still opens. The files were written by those releases."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from cfg_policy import Policy, open_demos


@pytest.fixture(params=["v1"])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "released" / request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_demonstrations(stored):
    demos = open_demos("demos.zarr")
    assert demos[1].actions.tolist() == stored["actions"] and demos[1].rewards.tolist() == [0, 1, 2, 3, 4, 5]
    assert demos[1].observations["wrist"].sum() == stored["wrist_sum"]
    assert demos[1].labels == {"success": True, "note": "take 1"}
    assert (demos.column_names["joints"], demos.control_period) == (["hip", "knee"], 0.05)


def test_a_policy_plans_as_it_did_also_when_saved_again(stored):
    seen = {key: values[None, :2] for key, values in open_demos("demos.zarr")[1].observations.items()}
    Policy.load("run").save("again.safetensors")
    for path in ("run", "again.safetensors"):
        np.testing.assert_allclose(Policy.load(path).plan(seen, seed=0), stored["plan"], atol=1e-5)


def test_a_run_resumes_and_replays(stored, command):
    assert "perhaps seen in training" in command("eval", "run", "--demos", "demos.zarr")
    assert "Resuming from step 4" in command("train", "--out", "run", "--resume", "--steps=6")
    assert "Resuming from step 6" in command("train", "--out", "run", "--resume", "--steps=7")
