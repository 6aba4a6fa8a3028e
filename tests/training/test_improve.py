import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from toys import TINY, TINY_FLAGS, data_for, noisy, trained

from cfg_policy import (
    CfgPolicyError,
    Controller,
    Episode,
    Policy,
    evaluate_offline,
    improve,
    open_demos,
    train,
    write_demos,
)
from cfg_policy.data.episodes import as_demos
from cfg_policy.evaluation.results import Result, Rollout
from cfg_policy.training.rounds import Rounds
from cfg_policy.training.selection import select
from cfg_policy.training.value import Outcomes


class Ledge(gym.Env):
    """Six steps to the left or right. Ending far enough to the right is a success."""

    observation_space = gym.spaces.Dict({"pose": gym.spaces.Box(-9, 9, (2,), np.float64)})
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.pose = np.zeros(2)
        return {"pose": self.pose.copy()}, {"task": "ab"[seed % 2]}

    def step(self, action):
        self.pose += action[0], 1
        won = self.pose[1] == 6 and self.pose[0] > 2
        return {"pose": self.pose.copy()}, float(won), self.pose[1] == 6, False, {"is_success": won}


def wandering(count, **labels):
    """Random walks, whose state has a third column that the environment does not give."""
    episodes = []
    for actions in np.random.default_rng(0).uniform(-1, 1, (count, 6, 1)):
        state = np.stack([actions.cumsum() - actions[:, 0], np.arange(6), np.zeros(6)], 1)
        rated = {name: rate(actions.sum()) for name, rate in labels.items()}
        episodes.append(Episode({"state": state}, actions, actions[:, 0], rated))
    return episodes


@pytest.mark.parametrize("quality", ["rating", "success", "return", "advantage"])
def test_guidance_on_quality_goes_towards_the_good_and_needs_no_input(quality):
    episodes = wandering(200, rating=lambda end: round(end + 5), success=lambda end: end > 0.5)
    policy, start = trained(episodes, 200, 128, quality=quality, horizon=2), {"state": np.zeros((500, 2, 3))}
    hidden, asked, pushed = (policy.plan(start, {"quality": s}, seed=0)[:, 0].mean() for s in (0, 1, 3))
    assert abs(hidden) < 0.12 and hidden + 0.1 < asked < pushed - 0.1
    assert Controller(policy, runtime="eager").act(np.zeros(3)).shape == (1,)
    assert list(evaluate_offline(policy, episodes[:2]).growth) == ["state"]


@pytest.mark.parametrize(
    ("quality", "cause"),
    [
        ("advantage", "need an episode"),
        ("return", "no rewards"),
        ("rating", "no key"),
        ("state", "one finite"),
    ],
)
def test_a_quality_that_the_data_cannot_give(quality, cause):
    with pytest.raises(CfgPolicyError, match=cause):
        data_for(noisy(state=(2,), force=(1,)), quality=quality)


def test_advantages_have_their_closed_form():
    episodes = [
        Episode({}, np.zeros(steps), labels={"success": won})
        for steps, won in [(3, True), (4, False), (5, False)]
    ]
    outcomes = Outcomes(as_demos(episodes))
    assert outcomes.advantages(np.zeros(12), 1).tolist() == [0.75**2, 0.75, 1] + [0] * 9
    # A crash loses all that was left; at the time limit, only one step's worth.
    assert outcomes.advantages(np.ones(12), 0)[[2, 6, 11]].tolist() == [0, -1, -0.25]


def test_a_setting_is_taken_only_if_it_clearly_wins():
    policy = data_for(noisy(), horizon=8).policy

    def trial(guidance=None, lead=None, replan_every=None):
        wins = 50 + 5 * (guidance != 1) + 20 * (lead == 1) + (replan_every == 2)
        offset = 30 * (replan_every == 2)  # as many more successes, but mostly on other episodes
        return Result(
            guidance or 2, [Rollout(seed, offset <= seed < offset + wins, 0, 0) for seed in range(100)]
        )

    select(policy, trial, [1, 2], {"replan_every": [2], "lead": [1, 7]})
    assert (policy.control.guidance, policy.control.lead, policy.control.replan_every) == (2, 1, None)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    home = tmp_path_factory.mktemp("source")
    shape = TINY | {"inputs": ["state[:2]"], "horizon": 2}
    options = {
        "env_map": {"state[:2]": "pose"},
        "control": {"steps": 2, "guidance": 1},
        "evaluation": {"episodes": 200},
    }
    return train(
        demos=write_demos(home / "set", wandering(100)),
        env=Ledge,
        out=home / "run",
        steps=150,
        batch_size=128,
        policy=shape,
        **options,
    )


def test_improve_wins_resumes_and_drops_a_round_that_loses(source, tmp_path, monkeypatch):
    before = {path: path.read_bytes() for path in source.folder.rglob("*.*")}
    go = partial(improve, source.folder, tmp_path, env=Ledge)
    first = go(rounds=1, episodes=200, steps=200, selection_episodes=50, guidance=[3])
    assert first.result.success_rate > source.result.success_rate + 0.3 and list(first.result.by_task) == [
        "a",
        "b",
    ]
    assert [result["guidance"] for result in json.loads((tmp_path / "results.json").read_text())] == [
        {"quality": 3},
        {"quality": 1},
    ]
    assert first.policy.demonstrated.largest_step == source.policy.demonstrated.largest_step
    rollouts = open_demos(tmp_path / "rounds/1/rollouts.zarr")
    assert len(rollouts) == 200 and all(
        e.labels["success"] == (e.actions.sum() > 2) == e.rewards[-1] for e in rollouts
    )
    np.testing.assert_allclose(
        rollouts[7].observations["input state(-2)"][1:, 0], rollouts[7].actions.cumsum()[:-1], atol=1e-6
    )

    with pytest.raises(CfgPolicyError, match="steps was 200, and is now 9"):
        go(resume=True, steps=9)
    monkeypatch.setattr(Rounds, "_guidances", lambda *_: [{"quality": -3}])
    second = go(resume=True, rounds=2)
    rounds = json.loads((tmp_path / "improve.json").read_text())["rounds"]
    assert [(row["kept"], row["env_steps"]) for row in rounds] == [(True, 1800), (False, 1800)]
    assert second.result.as_dict() == first.result.as_dict() and before == {
        path: path.read_bytes() for path in before
    }
    assert (tmp_path / "metrics.jsonl").read_text().count("improve/round") == 2


def test_rollouts_from_a_robot_need_no_environment(source, tmp_path, command, refusal):
    assert "Pass --rollouts" in refusal("improve", source.folder, "--out", tmp_path / "new")
    assert "another folder" in refusal("improve", source.folder, "--out", source.folder)
    rollouts = write_demos(tmp_path / "robot", wandering(20, success=lambda end: end > 0))
    printed = command(
        "improve",
        source.folder,
        "--out",
        tmp_path / "new",
        "--rollouts",
        rollouts,
        "--steps=2",
        "--guidance",
        2,
    )
    assert "nothing shows that this policy is better" in printed
    assert Policy.load(tmp_path / "new").control.guidance == {"quality": 2}
    command(
        "train",
        "--init",
        tmp_path / "new",
        "--demos",
        write_demos(tmp_path / "plain", noisy(1, state=(3,))),
        "--out",
        tmp_path / "tuned",
        "--steps=1",
    )
    assert "Resuming from round 2" in command("improve", source.folder, "--out", tmp_path / "new", "--resume")
    assert "holds an improvement" in refusal("train", "--out", tmp_path / "new", "--resume", *TINY_FLAGS)
