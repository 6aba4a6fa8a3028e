"""A rover that drives from its dock, round obstacles, to whichever of three beacons it is told."""

import string
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from cfg_policy.envs import world

TOP_SPEED, TOP_TURN = 1.5, 2.0  # metres and radians per second
COLOURS = ("red", "green", "blue")
WORDINGS = {
    "training": (
        "go to the {} beacon",
        "drive to the {} goal",
        "{}",
        "head for the {} marker",
        "please reach the {} target",
        "the {} one is where you should stop",
        "move towards {}",
        "find the {} light and park there",
        "your destination is {}",
        "can you get to the {} post?",
    ),
    "unseen": (
        "navigate over to the {} pillar",
        "I want you at the {} spot",
        "make your way to whichever tower is {}",
        "{} flag, quickly",
        "finish beside the lamp that glows {}",
    ),
}


class Rover(gymnasium.Env):
    """Actions are forward speed and turn rate, as shares of the top ones. Reaching the goal earns 1.

    A collision or another goal ends the episode as a failure. `wordings` adds the goal as an instruction.
    """

    metadata: ClassVar[dict[str, Any]] = {  # type: ignore[misc]
        "render_modes": ["rgb_array"],
        "render_fps": 10,
        "demonstrator": "cfg_policy.envs.driver:Driver",
        "column_names": {"action": ["speed", "turn"], "odometry": ["x", "y", "cos", "sin"]},
    }
    control_period = 0.1

    def __init__(
        self, camera: bool = False, wordings: str | None = None, render_mode: str | None = None
    ) -> None:
        if wordings is not None and wordings not in WORDINGS:
            raise ValueError(f"wordings must be one of {list(WORDINGS)}, not {wordings!r}")
        self.has_camera, self.wordings, self.render_mode = camera, wordings, render_mode
        self.action_space = spaces.Box(-1, 1, (2,))
        reach = np.array([40, 40, 1, 1], dtype=np.float32)
        sensors: dict[str, spaces.Space] = {
            "scan": spaces.Box(0, world.SCAN_RANGE, world.SCAN_ANGLES.shape),
            "odometry": spaces.Box(-reach, reach),
            "goal": spaces.Discrete(len(world.GOALS)),
        }
        if camera:
            sensors["camera"] = spaces.Box(0, 255, (world.CAMERA_ROWS, world.CAMERA_COLUMNS, 3), np.uint8)
        if wordings:
            sensors["instruction"] = spaces.Text(64, charset=string.ascii_letters + " ,?")
        self.observation_space = spaces.Dict(sensors)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        rng = self.np_random
        self.obstacles = world.place_obstacles(rng)
        self.goal = int(rng.integers(len(world.GOALS)))
        self.pose = np.array([0, 0, np.pi / 2 + rng.uniform(-0.5, 0.5)])  # x, y, heading
        self.odometry = self.pose.copy()
        wording = rng.random()  # always drawn, so that a seed is the same episode under every option
        if self.wordings:
            choices = WORDINGS[self.wordings]
            self.instruction = choices[int(wording * len(choices))].format(COLOURS[self.goal])
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        motion = np.clip(action, -1, 1) * (TOP_SPEED, TOP_TURN) * self.control_period
        _advance(self.odometry, *motion)
        _advance(self.pose, *(motion * self.np_random.normal(1, 0.02, 2)))  # wheels slip, so odometry drifts
        crashed = world.collides(self.pose[:2], self.obstacles)
        reached = np.hypot(*(world.GOALS - self.pose[:2]).T) < world.GOAL_RADIUS
        success = bool(reached[self.goal])
        info = {"is_success": success, "collision": crashed}
        return self._observe(), float(success), crashed or bool(reached.any()), False, info

    def render(self) -> Any:
        if self.render_mode == "rgb_array":
            return world.overhead(self.pose[:2], self.pose[2], self.obstacles, self.goal)
        return None

    def _observe(self) -> dict[str, Any]:
        x, y, heading = self.odometry
        view = (self.pose[:2], self.pose[2], self.obstacles)
        observation: dict[str, Any] = {
            "scan": world.scan(*view).astype(np.float32),
            "odometry": np.array([x, y, np.cos(heading), np.sin(heading)], dtype=np.float32),
            "goal": np.int64(self.goal),
        }
        if self.has_camera:
            observation["camera"] = world.camera(*view)
        if self.wordings:
            observation["instruction"] = self.instruction
        return observation


def _advance(pose: np.ndarray, distance: float, turn: float) -> None:
    midway = pose[2] + turn / 2
    pose += distance * np.cos(midway), distance * np.sin(midway), turn
