import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import safetensors.torch
from toys import noisy, trained, untrained

from cfg_policy import CfgPolicyError, Policy, write_demos
from cfg_policy.policy.file import checksums
from cfg_policy.settings import ControlSettings

ROBOT = """
import sys, numpy as np
from cfg_policy import Controller, Policy
policy = Policy.load(sys.argv[1])
Controller(policy, runtime="eager").act({"state": [1, 2]})
assert not {"lightning", "wandb", "zarr", "gymnasium", "matplotlib"} & set(sys.modules)
print(policy.plan({"state": np.ones((1, 2, 2))}, guidance=2, noise=np.ones((1, 4, 2))).tolist())
"""


def test_a_light_new_process_gives_the_same_actions_without_the_data(tmp_path):
    store = write_demos(tmp_path / "demos.zarr", noisy())
    policy = trained(store)
    policy.save(tmp_path)
    shutil.rmtree(store)
    printed = subprocess.check_output([sys.executable, "-c", ROBOT, tmp_path])
    expected = policy.plan({"state": np.ones((1, 2, 2))}, guidance=2, noise=np.ones((1, 4, 2)))
    np.testing.assert_array_equal(json.loads(printed), expected)


def test_the_file_holds_the_spec_the_map_and_the_controller_defaults(tmp_path):
    names = {"state": ["x", "y", "z"], "action": ["left", "right"]}
    policy = untrained(write_demos(tmp_path / "d.zarr", noisy(state=(3,)), names, 0.05), inputs=["state[1:]"])
    policy.control = ControlSettings({"state[1:]": 1.5}, steps=3, replan_every=1)
    policy.env_map, policy.action_bounds = {"state[1:]": "position"}, ([-1, -2], [1, 2])
    policy.save(tmp_path)
    loaded = Policy.load(tmp_path / "policy.safetensors")
    for name in ("spec", "settings", "control", "env_map", "action_bounds"):
        assert getattr(loaded, name) == getattr(policy, name)
    assert (loaded.spec.inputs[0].column_names, loaded.spec.action_names) == (("y", "z"), ("left", "right"))
    assert loaded.spec.control_period == 0.05


@pytest.fixture
def path(tmp_path):
    untrained().save(tmp_path)
    return tmp_path / "policy.safetensors"


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_a_truncated_file_is_refused(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CfgPolicyError, match="truncated"):
        Policy.load(path)


def replace_text(old, new):
    return lambda _, metadata: metadata.update(policy=metadata["policy"].replace(old, new))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors, _: tensors.pop("actions.std"), "'actions.std' is missing"),
        (lambda tensors, _: tensors["actions.mean"].fill_(np.nan), "holds a NaN"),
        (lambda _, metadata: metadata.update(version="99"), "format version 99"),
        (lambda _, metadata: metadata.pop("format"), "not a cfg-policy policy"),
        (replace_text('"action_size": 2', '"action_size": "two"'), "spec.action_size"),
        (replace_text('"width": 32', '"width": 64'), "does not fit"),
        (replace_text('"gated"', '"this:s"'), "not one of"),
    ],
)
def test_a_damaged_file_is_refused_and_imports_nothing(path, damage, cause):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    damage(tensors, metadata)
    metadata["checksums"] = json.dumps(checksums(metadata["policy"], tensors))  # damaged before it was saved
    path.write_bytes(safetensors.torch.save(tensors, metadata))
    with pytest.raises(CfgPolicyError, match=cause):
        Policy.load(path)
    assert "this" not in sys.modules
