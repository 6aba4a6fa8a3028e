"""The rover's scripted demonstrator."""

import math
from typing import Any

import gymnasium
import numpy as np

from cfg_policy.envs import world
from cfg_policy.envs.rover import Rover


class Driver:
    """Drives one episode as a person might: either way round an obstacle, at its own pace, and unsteadily.

    With probability `confusion` it heads for a wrong goal, so that the episode's label is wrong.
    """

    def __init__(self, env: gymnasium.Env, rng: np.random.Generator, confusion: float = 0.0) -> None:
        if not isinstance(env.unwrapped, Rover):
            raise TypeError("the Driver drives only the Rover")
        self.rover, self.rng = env.unwrapped, rng
        others = [goal for goal in range(len(world.GOALS)) if goal != self.rover.goal]
        self.target = world.GOALS[rng.choice(others) if rng.random() < confusion else self.rover.goal]
        self.pace, self.clearance = rng.uniform(0.65, 0.95), rng.uniform(0.3, 0.6)
        self.sides: dict[int, float] = {}  # by obstacle: 1 passes on its left
        self.wobble = np.zeros(2)

    def __call__(self, observation: Any) -> np.ndarray:
        error = math.remainder(self._bearing() - self.rover.pose[2], math.tau)
        self.wobble = 0.85 * self.wobble + self.rng.normal(0, (0.03, 0.1))
        intent = (self.pace * max(math.cos(error), 0.2), 1.5 * error)
        return np.clip(intent + self.wobble, -1, 1).astype(np.float32)

    def _bearing(self) -> float:
        """Towards the goal or, if an obstacle is in the way, past the nearest such."""
        position, obstacles = self.rover.pose[:2], self.rover.obstacles
        bearing = math.atan2(*(self.target - position)[::-1])
        distances = np.hypot(*(obstacles[:, :2] - position).T)
        for index in distances.argsort():
            direction = math.atan2(*(obstacles[index, :2] - position)[::-1])
            berth = obstacles[index, 2] + world.ROBOT_RADIUS + self.clearance
            half_width = math.asin(min(1, berth / distances[index]))
            offset = math.remainder(bearing - direction, math.tau)
            if abs(offset) < half_width:
                if index not in self.sides:  # the shorter way is only the likelier one
                    self.sides[index] = 1 if self.rng.uniform(-1, 1) < offset / half_width else -1
                return direction + self.sides[index] * half_width
        return bearing
