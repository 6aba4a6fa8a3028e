import gymnasium as gym
import numpy as np
import pytest

from cfg_policy import open_demos

pytest.importorskip("metaworld")


def test_the_experts_solve_each_task(command, tmp_path):
    command("record", "--env=cfg_policy.envs:MT10-v0", "--episodes=10", "--out", tmp_path / "set")
    demos = open_demos(tmp_path / "set")
    assert [episode.observations["task"][0] for episode in demos] == list(range(10))
    assert sum(episode.labels["success"] for episode in demos) >= 9


def test_a_seed_fixes_the_goal_and_the_next_one_of_its_task_has_another():
    with gym.make("cfg_policy.envs:MT10-v0") as env:
        (first, info), (other, _) = env.reset(seed=1), env.reset(seed=11)
        env.step(np.ones(4, np.float32))
        assert info == {"task": "push-v3"} and (first["state"][-3:-1] != other["state"][-3:-1]).all()
        np.testing.assert_allclose(env.reset(seed=1)[0]["state"], first["state"], atol=1e-6)
