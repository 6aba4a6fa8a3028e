import numpy as np
import pytest
import torch
from toys import data_for, noisy, ramps, untrained

from cfg_policy import CfgPolicyError, Episode


def every_window(episodes, **settings):
    windows = data_for(episodes, **settings).windows
    observations, actions = windows[np.arange(len(windows))]
    return [values[..., 0] for values in observations], actions[..., 0]


def test_a_chunk_starts_now():
    (seen,), actions = every_window(ramps([20]))
    assert seen[5].tolist() == [4, 5] and actions[5].tolist() == [5, 6, 7, 8]
    assert seen[0].tolist() == [0, 0] and actions[18].tolist() == [18, 19, 19, 19]


def test_no_window_mixes_episodes_and_a_subset_gives_the_same_ones():
    episodes = ramps([1, 3, 20])
    (seen,), actions = every_window(episodes, horizon=16, history=3)
    owners = torch.cat([seen, actions], dim=1) // 100
    assert (owners == torch.tensor([0] + [1] * 3 + [2] * 20)[:, None]).all()
    (some_seen,), some_actions = every_window(episodes[1:2], horizon=16, history=3)
    assert torch.equal(some_seen, seen[1:4]) and torch.equal(some_actions, actions[1:4])


def test_a_goal_is_the_end_of_its_own_episode():
    (_, goal), _ = every_window(ramps([2, 3]), goals={"target": "state[1]"})
    assert goal.tolist() == [[1], [1], [102], [102], [102]]
    policy, state = untrained(ramps(), goals={"target": "state[1]"}), np.zeros((1, 2, 2))
    assert policy.plan({"state": state, "target": [[19.0]]}, guidance={"target": 2}).shape == (1, 4, 2)
    with pytest.raises(CfgPolicyError, match=r"lacks \['target'\]"):  # the present state never stands in
        policy.plan({"state": state})


@pytest.mark.parametrize("key", ["state", "action"])
def test_a_nan_is_named_by_key_episode_and_step(key):
    episodes = ramps()
    (episodes[3].actions if key == "action" else episodes[3].observations[key])[17, 1] = np.nan
    with pytest.raises(CfgPolicyError, match=f"'{key}' holds a NaN or an infinity in episode 3, step 17"):
        data_for(episodes)


def test_kinds_are_inferred_and_bookkeeping_is_left_out():
    observations = {
        "arm": {"joints": np.zeros((300, 7))},
        "keypoints": np.zeros((300, 9, 2)),
        "planes": np.zeros((300, 3, 16, 20), np.uint8),
        "mode": np.arange(300) % 2 * 5 - 1,
        "ticks": np.arange(300) % 100,
        "is_grasping": np.arange(300) > 9,
        "timestamp": np.arange(300.0),
        "next_state": np.zeros((300, 7)),
    }
    spec = untrained([Episode(observations, np.zeros(300), labels={"success": True})]).spec
    assert {item.name: (item.kind, item.shape, item.classes) for item in spec.inputs} == {
        "arm/joints": ("vector", (7,), ()),
        "keypoints": ("vector", (18,), ()),
        "planes": ("image", (16, 20, 3), ()),
        "mode": ("label", (), (-1, 4)),
        "ticks": ("vector", (1,), ()),
        "is_grasping": ("label", (), (0, 1)),
    }


@pytest.mark.parametrize(
    ("episodes", "settings", "cause"),
    [
        (noisy(), {"inputs": ["stat"]}, r"no key 'stat' in episode 0. Its keys are \['state'\]"),
        (noisy(), {"inputs": ["state[:3]"]}, "it has 2"),
        (noisy(), {"inputs": []}, "at least one input"),
        (noisy(), {"input_dropout": {"goal": 0.2}}, "input_dropout names 'goal'"),
        (noisy(), {"kinds": {"state": "image"}}, "cannot be of the kind image"),
        (noisy(), {"classifier": "state"}, r"the labels are \[\]"),
        (noisy() + noisy(state=(3,)), {}, r"episode 4.*shape \(3,\)"),
        (noisy() + noisy(actions=3), {}, "episode 4.*3 columns, not 2"),
        ([Episode({"state": np.zeros((5, 2))}, np.zeros((4, 2)))], {}, "one row per action"),
    ],
)
def test_mistakes_are_named(episodes, settings, cause):
    with pytest.raises(CfgPolicyError, match=cause):
        data_for(episodes, **settings)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_frames_that_fit_on_the_device_give_the_same_batches(device):
    data = data_for(noisy(left=(16, 16, 3), right=(16, 16, 3)))
    before = data.batch(0).observations
    data.windows.move_frames(torch.device(device), room=1.5 * data.windows.values["left"].nbytes)
    assert list(data.windows.resident) == ["left"]
    torch.testing.assert_close([values.cpu() for values in data.batch(0).observations], before)
