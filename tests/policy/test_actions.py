from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from toys import data_for, histories, ramps, trained

from cfg_policy import CfgPolicyError, Controller, Episode, Policy
from cfg_policy.control.onnx_graph import OnnxGraph
from cfg_policy.data.episodes import as_demos
from cfg_policy.policy import rotations
from cfg_policy.policy.actions import difference

WRITERS = {
    "axis_angle": Rotation.as_rotvec,
    "quaternion_xyzw": Rotation.as_quat,
    "quaternion_wxyz": lambda turns: turns.as_quat(scalar_first=True),
}


def round_trip(data):
    observations, actions = data.windows[np.arange(len(data.windows))]
    space = data.policy.actions
    anchor = space.anchor(dict(zip(data.policy.spec.names, observations, strict=True)))
    return actions, space.coordinates(actions, anchor), space.decode(space.encode(actions, anchor), anchor)


def named(actions, state, action_names, state_names):
    demos = as_demos([Episode({"state": state}, actions)])
    return replace(demos, column_names={"action": action_names, "state": state_names})


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("relative", [None, {"action": "pose"}])
def test_rotations_become_two_columns_of_their_matrix_and_come_back(form, relative):
    rng = np.random.default_rng(0)
    wanted, present = Rotation.random(200, rng=rng), Rotation.random(200, rng=rng)
    episode = Episode({"pose": WRITERS[form](present)}, WRITERS[form](wanted))
    _, six, back = round_trip(data_for([episode], horizon=1, relative=relative, rotations={"action": form}))
    matrices = (present.inv() * wanted if relative else wanted).as_matrix()
    np.testing.assert_allclose(six[:, 0], matrices[:, :, :2].mT.reshape(-1, 6), atol=1e-5)
    read = Rotation.from_quat(rotations.to_quaternion(back[:, 0], form).numpy(), scalar_first=True)
    assert (read * wanted.inv()).magnitude().max() < 1e-3


def test_q_and_minus_q_are_one_rotation_and_commands_keep_the_usual_sign():
    q = Rotation.from_rotvec([[3.0 + 0.01 * t, 0.1, 0] for t in range(30)]).as_quat()
    flipped = q * np.where(np.arange(30) % 5, 1, -1)[:, None]
    forms = {"action": "quaternion_xyzw", "pose": "quaternion_xyzw"}
    data = data_for([Episode({"pose": flipped}, flipped)], horizon=1, rotations=forms)
    np.testing.assert_allclose(round_trip(data)[2][:, 0], q, atol=1e-4)
    assert max(data.policy.demonstrated.largest_step) < 0.01
    assert np.array_equal(*(data.policy.plan({"pose": sign * q[None, :2]}, seed=0) for sign in (1, -1)))


def test_179_to_minus_179_degrees_is_a_step_of_two():
    angles = np.array([175, 177, 179, -179, -177.0])[:, None]
    episode = Episode({"yaw": angles - 1}, angles)
    data = data_for([episode], horizon=2, rotations={"action": "degrees"}, relative={"action": "yaw"})
    actions, coordinates, back = round_trip(data)
    assert torch.atan2(*coordinates[2].T.flip(0)).rad2deg().tolist() == pytest.approx([1, 3], abs=1e-3)
    np.testing.assert_allclose(back, actions, atol=1e-3)
    assert difference(angles[3], angles[2], data.policy.spec) == data.policy.demonstrated.largest_step == [2]


def test_columns_pair_by_name_and_a_gripper_stays_absolute():
    t = np.arange(9.0)[:, None]
    demos = named(t * [1, 10, 100], t * [100, 10, 1, 7], ["a", "b", "grip"], ["grip", "b", "a", "other"])
    data = data_for(demos, inputs=["state"], relative="state", absolute=["grip"])
    actions, coordinates, back = round_trip(data)
    assert coordinates[2].tolist() == [[0, 0, 200], [1, 10, 300], [2, 20, 400], [3, 30, 500]]
    assert data.policy.actions.high.tolist() == [3, 30, 800]  # the statistics are of the relative actions
    np.testing.assert_allclose(back, actions, atol=1e-4)


def test_the_action_space_survives_the_file_and_the_fast_runtime(tmp_path):
    rng = np.random.default_rng(0)
    poses = np.concatenate([rng.uniform(-3, 3, (40, 2)), Rotation.random(40, rng=rng).as_rotvec()], 1)
    episodes = [Episode({"pose": poses[:-1]}, poses[1:])]
    forms = {"action[1]": "radians", "action[2:]": "axis_angle", "pose[2:]": "axis_angle"}
    policy = trained(episodes, inputs=["pose"], relative={"action": "pose"}, rotations=forms)
    policy.save(tmp_path)
    controller = Controller(Policy.load(tmp_path), steps=2, device="cpu")
    controller.reset(seed=0)
    controller.act({"pose": poses[0]})
    assert isinstance(controller.plans.runtime, OnnxGraph)
    expected = policy.plan({"pose": poses[None, [0, 0]]}, steps=2, seed=0)
    np.testing.assert_allclose(controller.chunks, expected, atol=1e-3)
    with pytest.raises(CfgPolicyError, match="actions are relative to it"):
        policy.plan(histories(episodes), absent="pose")


def test_after_an_episode_a_velocity_stops_and_a_position_holds():
    data = data_for(ramps([3]), action_kind={"action[0]": "velocity", "action[1]": "position"})
    assert data.windows.chunks(np.array([1]))[0].tolist() == [[1, 1], [2, 2], [0, 2], [0, 2]]


@pytest.mark.parametrize(
    ("names", "settings", "cause"),
    [
        ([], {"relative": "state"}, "their order proves nothing"),
        (["a", "x"], {"relative": "state"}, r"none named \['x'\]"),
        ([], {"relative": "pose"}, "the inputs are"),
        ([], {"relative": {"action": "state[0]"}}, "2 columns with 1"),
        ([], {"relative": {"action": "state"}, "action_kind": "delta"}, "only a position"),
        ([], {"relative": {"action": "state"}, "inputs": ["state[0]"]}, r"columns \[1\], which are in none"),
        (["a", "b"], {"action_kind": {"grip": "position"}}, "'grip' is no action column"),
        ([], {"rotations": {"action": "axis_angle"}}, "takes 3"),
        ([], {"rotations": {"action": "degrees", "action[0]": "degrees"}}, "overlaps"),
        ([], {"rotations": {"action[0]": "radians"}}, "more than one turn"),
    ],
)
def test_mistakes_are_named(names, settings, cause):
    values = np.arange(20.0).reshape(10, 2)
    with pytest.raises(CfgPolicyError, match=cause):
        data_for(named(values, values, names, ["a", "b"]), **settings)
