import threading
from functools import partial

import av
import gymnasium as gym
import loky
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toys import Walk, noisy, untrained

from cfg_policy import CfgPolicyError, Controller, evaluate
from cfg_policy.evaluation import workers
from cfg_policy.evaluation.rollouts import in_waves
from cfg_policy.evaluation.waves import Waves
from cfg_policy.settings import ROVER

run = partial(evaluate, episodes=7, seed=10, steps=2, runtime="eager")


@pytest.fixture
def policy():
    return untrained()


def assert_same_episodes(result, expected):
    assert [(e.seed, e.length, e.success) for e in result.per_episode] == [
        (e.seed, e.length, e.success) for e in expected.per_episode
    ]
    np.testing.assert_allclose(
        *([e.total_reward for e in r.per_episode] for r in (result, expected)), atol=1e-4
    )


@pytest.mark.parametrize("parallel", [1, 3, 16])
def test_each_seed_runs_once_as_it_would_in_a_plain_loop(policy, parallel):
    resets = []
    result = run(policy, Walk, episodes=20, parallel=parallel, env_kwargs={"log": resets})
    assert resets == [episode.seed for episode in result.per_episode] == list(range(10, 30))
    env = Walk()
    controller = Controller(policy, steps=2, runtime="eager", action_space=env.action_space)
    for episode in result.per_episode:
        (observation, _), done, rewards = env.reset(seed=episode.seed), False, []
        controller.reset(seed=episode.seed)
        while not done:
            observation, reward, done, _, _ = env.step(controller.act(observation))
            rewards.append(reward)
        assert (episode.length, episode.total_reward, episode.max_reward) == pytest.approx(
            (len(rewards), sum(rewards), max(rewards)), abs=1e-4
        )


@pytest.mark.parametrize("mode", AutoresetMode)
def test_ready_vector_environments_in_every_autoreset_mode(policy, mode):
    env = SyncVectorEnv([Walk] * 3, autoreset_mode=mode)
    assert_same_episodes(run(policy, env), run(policy, Walk))
    assert not env.closed


def test_a_vector_environment_of_tensors(policy):
    class Tensors(gym.vector.VectorWrapper):
        def reset(self, **options):
            observation, info = self.env.reset(**options)
            return torch.tensor(observation), info

        def step(self, actions):
            *outcome, info = self.env.step(actions.numpy())
            return *map(torch.tensor, outcome), {key: torch.tensor(value) for key, value in info.items()}

    assert_same_episodes(run(policy, Tensors(SyncVectorEnv([Walk] * 3))), run(policy, Walk))


def test_a_last_observation_is_never_acted_on(policy):
    class Exploding(Walk):
        def step(self, action):
            observation, reward, done, *rest = super().step(action)
            return observation * (np.nan if done else 1), reward, done, *rest

    for env in (Exploding, SyncVectorEnv([Exploding] * 3)):
        assert_same_episodes(run(policy, env), run(policy, Walk))


def test_factories_instances_and_nested_observations(policy):
    expected = run(policy, Walk)
    assert_same_episodes(run(policy, Walk()), expected)
    with pytest.raises(CfgPolicyError, match=r"lacks \['state'\]: it has \['arm/joints'\]"):
        run(policy, "toys:nested_walk")
    policy.env_map = {"state": "arm/joints"}
    assert_same_episodes(run(policy, "toys:nested_walk"), expected)


@pytest.mark.parametrize(("signal", "rate"), [("is_success", 1), ("success", 1), (None, None)])
def test_success_on_the_last_step_counts_and_silence_is_unknown(policy, signal, rate):
    result = run(policy, Walk, env_kwargs={"signal": signal})
    assert result.success_rate == rate
    assert ("success unknown" in str(result)) == (result.success_interval is None) == (rate is None)


def test_step_caps(policy, capsys):
    endless = partial(Walk, endless=True)

    def length(env, **options):
        return run(policy, env, episodes=1, steps=1, replan_every=4, **options).per_episode[0].length

    assert length(endless, max_steps=30) == 30
    assert length(lambda: gym.wrappers.TimeLimit(endless(), 1010)) == 1010
    assert "stopped" not in capsys.readouterr().out
    assert length(endless) == 1000
    assert "stopped after 1000 steps" in capsys.readouterr().out


def test_videos_show_whole_episodes(tmp_path):
    policy = untrained(noisy(scan=(24,)))
    result = run(policy, ROVER, episodes=3, parallel=1, max_steps=9, video_folder=tmp_path)
    assert [path.name for path in result.videos] == ["seed-10.mp4", "seed-11.mp4"]
    with av.open(result.videos[1]) as video:
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in video.decode()]
    env = gym.make(ROVER, render_mode="rgb_array")
    env.reset(seed=11)
    assert len(frames) == result.per_episode[1].length
    assert np.abs(frames[0] - env.render()).mean() < 3


@pytest.mark.parametrize(
    ("env", "options", "cause"),
    [
        ("Nowhere-v0", {}, "Cannot make the environment Nowhere-v0"),
        ("no_such_package/Task-v0", {}, "Cannot import no_such_package"),
        ("./my.py:make", {}, "not a module's name"),
        ("CartPole-v1", {}, "must be a Box"),
        ("Pendulum-v1", {}, "2 numbers per action"),
        (ROVER, {"env_kwargs": {"colour": 1}}, "colour"),
        (Walk, {"episodes": 0}, "episodes must be"),
        (Walk, {"seed": -1}, "seed must be"),
    ],
)
def test_mistakes_are_named(policy, env, options, cause):
    with pytest.raises(CfgPolicyError, match=cause):
        run(policy, env, **options)


def test_a_worker_process_takes_waves_and_changes_no_result(monkeypatch):
    policy, options = untrained(), {"episodes": 48, "parallel": 16, "steps": 1, "device": "cpu"}
    alone = evaluate(policy, "toys:Walk", workers=0, **options)
    play, played, work, taken = Waves.__call__, [], workers._work, threading.Event()

    def slowly(self, seeds):
        assert taken.wait(100)
        played.append(seeds)
        return play(self, seeds)

    submit = loky.ProcessPoolExecutor.submit
    monkeypatch.setattr(
        loky.ProcessPoolExecutor,
        "submit",
        lambda pool, task, *a: (task is work and taken.set(), submit(pool, task, *a))[1],
    )
    monkeypatch.setattr(Waves, "__call__", slowly)
    assert evaluate(policy, "toys:Walk", workers=1, **options).as_dict() == alone.as_dict()
    assert range(16, 32) not in played


def test_waves_cover_the_seeds_in_order_and_shrink_at_the_end():
    waves = list(in_waves(range(7, 507), 50, 16))
    assert [seed for wave in waves for seed in wave] == list(range(7, 507))
    assert [len(wave) for wave in waves] == [50] * 8 + [33, 22, 16, 16, 13]
