"""Meta-World's MT10 as one environment, with its scripted experts. The seed decides the task and its goal."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from cfg_policy.errors import require

TASKS = list(require("metaworld.env_dict").MT10_V3.items())


class MT10(gymnasium.Env):
    """Seed s is task s mod 10, with a goal drawn as Meta-World draws it. Success ends an episode."""

    metadata: ClassVar[dict[str, Any]] = {  # type: ignore[misc]
        "render_modes": [],
        "demonstrator": "cfg_policy.envs.mt10:expert",
        "column_names": {"action": ["x", "y", "z", "grip"]},
    }
    control_period = 0.0125

    def __init__(self) -> None:
        self.action_space = spaces.Box(-1, 1, (4,))
        state = spaces.Box(-np.inf, np.inf, (39,), np.float64)
        self.observation_space = spaces.Dict({"state": state, "task": spaces.Discrete(len(TASKS))})
        self.arms: dict[int, Any] = {}  # made when first needed, since each takes a moment

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.task = int(self.np_random.integers(len(TASKS))) if seed is None else seed % len(TASKS)
        name, make = TASKS[self.task]
        if self.task not in self.arms:
            arm = self.arms[self.task] = make()
            # What Meta-World's own goal-observable environments set, but with a new goal at each reset.
            arm._partially_observable, arm._freeze_rand_vec, arm._set_task_called = False, False, True
            arm.seeded_rand_vec = True
            del arm.sawyer_observation_space
        self.arms[self.task].seed(int(self.np_random.integers(2**31)))
        return self._observe(self.arms[self.task].reset()[0]), {"task": name}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        state, reward, _, truncated, info = self.arms[self.task].step(action)
        return (
            self._observe(state),
            float(reward),
            bool(info["success"]),
            truncated,
            {"success": info["success"]},
        )

    def close(self) -> None:
        for arm in self.arms.values():
            arm.close()

    def _observe(self, state: np.ndarray) -> dict[str, Any]:
        return {"state": state, "task": np.int64(self.task)}


def expert(env: Any, rng: np.random.Generator) -> Callable[[dict[str, Any]], np.ndarray]:
    policy = require("metaworld.policies").ENV_POLICY_MAP[TASKS[env.unwrapped.task][0]]()

    def act(observation: dict[str, Any]) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # that its commands exceed the bounds
            return policy.get_action(observation["state"].copy()).clip(-1, 1)

    return act
