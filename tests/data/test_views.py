import numpy as np
import pytest
from toys import TINY, noisy, ramps

from cfg_policy import CfgPolicyError, DemoDataModule, Episode, PolicySettings, train, write_demos
from cfg_policy.data.episodes import as_demos
from cfg_policy.data.views import apply_view, open_sets
from cfg_policy.settings import View


def viewed(episodes, /, action_kind=None, **view):
    return apply_view(as_demos(episodes), View(**view), PolicySettings(action_kind=action_kind))


def columns(episode):
    return episode.observations["state"][:, 0].tolist(), episode.actions[:, 0].tolist()


def test_choosing_keeps_the_recorded_numbers():
    assert [e.number for e in viewed(ramps([2] * 9), episodes="1-4, 8", exclude=[2, 3])] == [1, 4, 8]
    rated = [Episode(e.observations, e.actions, labels={"success": n > 1}) for n, e in enumerate(ramps())]
    assert [e.number for e in viewed(rated, episodes="success")] == [2, 3]


@pytest.mark.parametrize(("offset", "expected"), [(1, ([0, 1, 2], [1, 2, 3])), (-2, ([2, 3], [0, 1]))])
def test_an_action_offset(offset, expected):
    (episode,) = viewed(ramps([4, 1]), action_offset=offset)
    assert columns(episode) == expected


@pytest.mark.parametrize(
    ("kind", "actions"), [("position", [2, 5, 6]), ("delta", [3, 12, 6]), ("velocity", [1, 4, 2])]
)
def test_a_stride_still_gets_the_robot_there(kind, actions):
    demos = viewed(ramps([7]), kind, stride=3, control_period=0.1)
    assert columns(demos[0]) == ([0, 3, 6], actions) and demos.control_period == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("kind", "command", "kept"),
    [
        ("position", [5] * 9 + [6, 7, 8] + [9] * 9, range(8, 13)),
        ("velocity", [0] * 9 + [1, 1, 1] + [0] * 9, range(8, 13)),
        ("velocity", [1] * 18 + [0] * 3, range(19)),
        ("position", [5] * 21, range(21)),
    ],
)
def test_trimming_sees_through_a_noisy_column(kind, command, kept):
    actions = np.stack([command, (-1) ** np.arange(21) * 1e-3], 1)
    (episode,) = viewed([Episode({"state": np.arange(21)[:, None]}, actions)], kind, trim_idle=True)
    assert columns(episode)[0] == list(kept)


def test_sets_mix_by_weight_once_their_keys_and_rates_agree(tmp_path):
    slow = write_demos(tmp_path / "slow", ramps([10]), control_period=0.1)
    fast = [Episode({"q": e.observations["state"]}, e.actions) for e in ramps([1, 20])[1:]]
    fast = write_demos(tmp_path / "fast", fast, control_period=0.05)
    settings = PolicySettings(**TINY, action_kind="position")
    view = View(rename={"q": "state"}, stride=2, weight=3)
    demos = open_sets([(str(slow), View()), (str(fast), view)], settings, False)
    actions = DemoDataModule(demos, settings, batch_size=4000).batch(0).actions
    assert (actions[:, 0, 0] >= 100).float().mean() == pytest.approx(0.75, abs=0.03)

    entry = {"path": fast, "rename": {"q": "state"}, "stride": 2}
    run = train(demos=[slow, entry], out=tmp_path / "run", steps=1, batch_size=4, policy=settings)
    assert run.offline.names == [f"episode 0 of {slow}", f"episode 0 of {fast}"]
    with pytest.raises(CfgPolicyError, match=r"'state' is missing from episode 0 of .*fast"):
        train(demos=[slow, entry | {"rename": {}}], out=tmp_path / "other", policy=settings)
    with pytest.raises(CfgPolicyError, match="may have"):
        train(demos=[{"path": slow, "wieght": 2}], out=tmp_path / "other")


def test_held_out_episodes_reach_neither_batches_nor_statistics_and_copies_stay_together():
    data = DemoDataModule(ramps([5] * 10) * 2, TINY, batch_size=2000, validation=0.3)
    held = set(np.flatnonzero(data.held_out[:10]))
    assert len(held) == 3 and (data.held_out[:10] == data.held_out[10:]).all()
    assert set((data.batch(0).actions // 100).flatten().tolist()) == set(range(10)) - held
    assert set((data.validation_batch().actions // 100).flatten().tolist()) == held
    assert data.policy.actions.mean[0] == pytest.approx(np.mean([100 * n + 2 for n in set(range(10)) - held]))


def test_the_only_episode_of_a_label_is_never_held_out():
    episodes = [
        Episode(e.observations, e.actions, labels={"goal": min(n, 3)}) for n, e in enumerate(ramps([3] * 5))
    ]
    held = DemoDataModule(episodes, TINY | {"inputs": ["goal"]}, validation=0.8).held_out
    assert held.sum() == held[3:].sum() == 1


@pytest.mark.parametrize(
    ("view", "cause"),
    [
        ({"exclude": 9}, "no episode 9"),
        ({"episodes": "first"}, "Cannot read the episodes"),
        ({"episodes": 1, "exclude": 1}, "leave no episode"),
        ({"rename": {"a": "b"}}, "the keys are"),
        ({"rename": {"state": "other"}}, "two keys one name"),
        ({"stride": 2}, "Set policy.action_kind"),
        ({"trim_idle": True}, "Set policy.action_kind"),
        ({"action_offset": 12}, "No episode is longer"),
    ],
)
def test_mistakes_are_named(view, cause):
    with pytest.raises(CfgPolicyError, match=cause):
        viewed(noisy(state=(2,), other=(2,)), **view)
