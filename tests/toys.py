"""Small demonstrations, policies and environments for the tests."""

import gymnasium as gym
import lightning
import numpy as np

from cfg_policy import DemoDataModule, Episode, OptimizerSettings, PolicyModule, PolicySettings

TINY = {"width": 32, "depth": 1, "horizon": 4}
TINY_FLAGS = [f"--policy.{key}={value}" for key, value in TINY.items()] + ["--batch_size=16", "--steps=3"]
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
# Mean x, std x and std y of samples of class A, by guidance scale.
TWO_CLASS_TABLE = {0: (-0.01, 1.12, 0.49), 1: (-0.99, 0.49, 0.49), 3: (-1.53, 0.30, 0.49)}


def moments(points):
    points = np.asarray(points).reshape(-1, 2)
    return points[:, 0].mean(), points[:, 0].std(), points[:, 1].std()


def ramps(lengths=(20, 20, 20, 20)):
    """Both observation columns and both action columns count the steps, plus 100 per episode."""
    steps = [100.0 * number + np.arange(length) for number, length in enumerate(lengths)]
    return [Episode({"state": np.stack([t, t], 1)}, np.stack([t, t], 1)) for t in steps]


def noisy(actions=2, steps=12, **shapes):
    """Random episodes, with a key of each shape. Pictures are uint8, and 'label' is a class."""
    rng = np.random.default_rng(0)

    def values(key, shape):
        if key == "label":
            return rng.integers(3, size=steps)
        if len(shape) == 3:
            return rng.integers(256, size=(steps, *shape), dtype=np.uint8)
        return rng.normal(size=(steps, *shape))

    shapes = shapes or {"state": (2,)}
    return [
        Episode(
            {key: values(key, shape) for key, shape in shapes.items()}, 3 * rng.normal(size=(steps, actions))
        )
        for _ in range(4)
    ]


def data_for(episodes, batch_size=16, **settings):
    return DemoDataModule(episodes, PolicySettings(**TINY | settings), batch_size)


def untrained(episodes=None, **settings):
    return data_for(episodes or noisy(), **settings).policy


def trained(episodes, steps=3, batch_size=16, optimizer=None, **settings):
    data = data_for(episodes, batch_size, **settings)
    module = PolicyModule(data.policy, OptimizerSettings(**optimizer or {}))
    lightning.Trainer(max_steps=steps, **QUIET).fit(module, data)
    return module.averaged_policy()


def step_of(episode, t=0):
    return {key: values[t] for key, values in episode.observations.items()}


def histories(episodes, history=2):
    """Each episode's first steps, as a batch for `plan`."""
    return {
        key: np.stack([e.observations[key][:history] for e in episodes]) for key in episodes[0].observations
    }


class Walk(gym.Env):
    """Starts where its seed says, moves by its actions, and ends after 3 to 11 steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (2,))
    gain = 0.1

    def __init__(self, signal="is_success", endless=False, log=None):
        self.signal, self.endless, self.log = signal, endless, [] if log is None else log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.log.append(seed)
        self.position, self.left = self.np_random.normal(size=2), self.np_random.integers(3, 12)
        return self.position.copy(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.position += self.gain * action
        self.left -= 1
        done = self.left == 0 and not self.endless
        info = {self.signal: True} if done and self.signal else {}
        return self.position.copy(), float(self.position.sum()), bool(done), False, info


def nested_walk():
    space = gym.spaces.Dict({"arm": gym.spaces.Dict({"joints": Walk.observation_space})})
    return gym.wrappers.TransformObservation(Walk(), lambda position: {"arm": {"joints": position}}, space)
