"""What users stored with each released format still opens. The files were written by those releases."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from cfg_policy import Policy, open_demos

RELEASED = Path(__file__).parent / "released"
PLANS = {folder.name: json.loads((folder / "plans.json").read_text()) for folder in RELEASED.glob("v*")}


@pytest.fixture(autouse=True)
def in_a_copy(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / version, tmp_path / "copy"))
    shutil.copytree(RELEASED / "v1/demos.zarr", "demos.zarr", dirs_exist_ok=True)  # still the store's format


@pytest.mark.parametrize("version", ["v1"])
def test_demonstrations():
    demos, stored = open_demos("demos.zarr"), json.loads(Path("expected.json").read_text())
    assert demos[1].actions.tolist() == stored["actions"] and demos[1].rewards.tolist() == [0, 1, 2, 3, 4, 5]
    assert demos[1].observations["wrist"].sum() == stored["wrist_sum"]
    assert demos[1].labels == {"success": True, "note": "take 1"}
    assert (demos.column_names["joints"], demos.control_period) == (["hip", "knee"], 0.05)


@pytest.mark.parametrize(("version", "name"), sorted((v, name) for v in PLANS for name in PLANS[v]))
def test_a_policy_plans_as_it_did_also_when_saved_again(version, name):
    seen = {key: values[None, :2] for key, values in open_demos("demos.zarr")[1].observations.items()}
    Policy.load(name).save("again.safetensors")
    for path in (name, "again.safetensors"):
        np.testing.assert_allclose(Policy.load(path).plan(seen, seed=0), PLANS[version][name], atol=1e-5)


@pytest.mark.parametrize(
    ("version", "run", "seen"),
    [("v1", "run", "perhaps seen in training"), ("v2", "run", "held out"), ("v2", "unet", "held out")],
)
def test_a_run_resumes_and_replays(run, seen, command):
    assert seen in command("eval", run, "--demos", "demos.zarr")
    assert "Resuming from step 4" in command("train", "--out", run, "--resume", "--steps=6")
    assert "Resuming from step 6" in command("train", "--out", run, "--resume", "--steps=7")


@pytest.mark.parametrize("version", ["v2"])
def test_an_improvement_is_compared_and_improved_further(command):
    assert "improve.rounds" in command("compare", "unet", "improved", "--latency=false")
    command("improve", "improved", "--out=further", "--rollouts=demos.zarr", "--steps=2")
    assert json.loads(Path("further/improve.json").read_text())["earlier_rounds"] == 1
