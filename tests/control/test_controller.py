import gymnasium as gym
import numpy as np
import pytest
import torch
from toys import ramps, untrained

from cfg_policy import CfgPolicyError, Controller
from cfg_policy.settings import ControlSettings


def spied(**options):
    """A controller whose plans count on from the newest observation, and the histories that it planned on."""
    controller, seen = Controller(untrained(ramps()), runtime="eager", **options), []

    def plan(arguments):
        seen.append(arguments[4][..., 0].tolist())
        return arguments[4][:, -1:] + np.arange(4)[:, None] / 10

    controller.plans.runtime = plan
    return controller, seen


@pytest.mark.parametrize(
    ("options", "actions", "histories"),
    [
        ({"replan_every": 1}, [1, 2, 3, 4], [[1, 1], [1, 2], [2, 3], [3, 4]]),
        ({"replan_every": 3}, [1, 1.1, 1.2, 4], [[1, 1], [3, 4]]),
        ({"replan_every": 2, "lead": 1}, [1.1, 1.2, 3.1, 3.2], [[1, 1], [2, 3]]),
    ],
)
def test_history_is_consecutive_and_a_chunk_starts_now(options, actions, histories):
    controller, seen = spied(**options)
    buffer, taken = np.zeros(2, np.float32), []
    for _ in range(4):
        buffer += 1  # a driver that reuses its array
        taken.append(controller.act(buffer))
    assert [action[0] for action in taken] == pytest.approx(actions)
    assert [batch[0] for batch in seen] == histories


def test_only_a_finished_member_loses_its_history_and_queue():
    controller, seen = spied(num_envs=2, replan_every=4)
    actions = []
    for t in range(13):
        controller.reset(mask=[t == 3, t == 11])
        actions.append(controller.act(np.full((2, 2), t))[:, 0])
    first, second = np.transpose(actions)
    assert first == pytest.approx([0, 0.1, 0.2, 3, 3.1, 3.2, 3.3, 7, 7.1, 7.2, 7.3, 11, 11.1])
    assert second == pytest.approx([0, 0.1, 0.2, 0.3, 4, 4.1, 4.2, 4.3, 8, 8.1, 8.2, 11, 11.1])
    assert seen[1:3] == [[[3, 3]], [[3, 4]]] and seen[-1] == [[10, 11], [11, 11]]


def test_an_inactive_member_holds_its_action_and_does_not_plan():
    controller, seen = spied(num_envs=2, replan_every=1)
    controller.act(np.ones((2, 2)))
    assert controller.act(np.full((2, 2), 2), active=[True, False])[:, 0].tolist() == [2, 1]
    assert seen[-1] == [[1, 2]]


def test_a_bad_observation_gives_no_command_and_leaves_no_trace():
    controller, seen = spied(replan_every=2)
    controller.act([1, 1])
    with pytest.raises(CfgPolicyError, match="'state' holds a NaN"):
        controller.act([np.nan, 1])
    controller.act([2, 2])
    controller.act([3, 3])
    assert seen == [[[1, 1]], [[2, 3]]]


def test_noise_is_fresh_unless_seeded_and_differs_between_members():
    policy, state = untrained(), np.zeros((3, 2))
    batch, single = Controller(policy, num_envs=3, runtime="eager"), Controller(policy, runtime="eager")

    def first_action(controller, seed):
        controller.reset(seed=seed)
        return controller.act(state if controller.num_envs else state[0])

    unseeded = np.concatenate([first_action(batch, None), first_action(batch, None), [single.act(state[0])]])
    assert len(np.unique(unseeded, axis=0)) == 7
    singles = [first_action(single, seed) for seed in np.arange(5, 8)]
    np.testing.assert_allclose(first_action(batch, 5), singles, atol=1e-5)
    np.testing.assert_allclose(policy.plan(np.zeros((1, 2, 2)), seed=5)[0, 0], singles[0], atol=1e-5)


def test_actions_stay_within_the_demonstrations_and_the_environment():
    policy = untrained()
    space = gym.spaces.Box(np.array([-0.1, -np.inf]), np.array([0.1, np.inf]), dtype=np.float64)
    controller = Controller(policy, guidance=100, num_envs=200, action_space=space, runtime="eager")
    actions = controller.act(torch.randn(200, 2, generator=torch.Generator().manual_seed(0)) * 5)
    assert all(space.contains(action) for action in actions)
    assert np.abs(actions[:, 0]).max() == pytest.approx(0.1)
    low, high = policy.actions.low[1].item(), policy.actions.high[1].item()
    assert low <= actions[:, 1].min() and actions[:, 1].max() <= high
    assert min(actions[:, 1].min() - low, high - actions[:, 1].max()) < 1e-5


def test_defaults_come_from_the_policy():
    policy = untrained()
    policy.control, policy.action_bounds = ControlSettings(guidance=2, replan_every=3), ([0, 0], [0, 0])
    controller = Controller(policy, runtime="eager")
    assert (controller.control.guidance, controller.replan_every) == (2, 3)
    assert controller.act([0, 0]).tolist() == [0, 0]
    assert Controller(policy, guidance=0, runtime="eager").control.guidance == 0


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: spied(replan_every=5), r"exceeds the horizon \(4\)"),
        (lambda: spied(replan_every=0), "replan_every must be"),
        (lambda: spied(replan_every=1.5), "replan_every must be"),
        (lambda: spied(action_space=gym.spaces.Box(0, 1, (3,))), "2 numbers per action"),
        (lambda: spied()[0].act(np.zeros((3, 2))), r"shape \(3, 2\)"),
        (lambda: spied(num_envs=3)[0].act(np.zeros(2)), "num_envs = 3"),
        (lambda: spied(num_envs=3)[0].reset(mask=[0, 2]), "3 booleans"),
        (lambda: spied(num_envs=3)[0].reset(seed=[1]), "one for each of 3"),
    ],
)
def test_mistakes_are_named(mistake, cause):
    with pytest.raises(CfgPolicyError, match=cause):
        mistake()


def test_when_replanning_every_tick_a_plan_continues_the_old_one_and_each_tick_keeps_its_noise():
    controller, calls = Controller(untrained(ramps(), horizon=16), replan_every=1, runtime="eager"), []
    plan = controller.plans.runtime
    controller.plans.runtime = lambda arguments: (
        calls.append((*arguments[1:4], plan(arguments))),
        calls[-1][-1],
    )[1]
    for _ in range(2):
        controller.act([0, 0])
    (noise, _, none, first), (next_noise, prefix, committed, second) = calls
    assert (none, committed) == (0, 3) and np.array_equal(prefix[0, :3], first[0, 1:4])
    assert np.array_equal(second[0, :3], first[0, 1:4]) and np.array_equal(
        next_noise[0, 0, :-1], noise[0, 0, 1:]
    )
