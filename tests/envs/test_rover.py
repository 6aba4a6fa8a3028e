import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from cfg_policy.envs import world
from cfg_policy.envs.rover import WORDINGS
from cfg_policy.evaluation.record import record_in_memory
from cfg_policy.settings import ROVER, RecordSettings


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"camera": True, "wordings": "training"}, {"wordings": "unseen"}])
def test_passes_the_checker(options):
    check_env(gym.make(ROVER, **options).unwrapped)


def test_the_scan_measures_discs_and_walls():
    def along_first_ray(position, heading):
        return world.scan(np.array(position), heading - world.SCAN_ANGLES[0], np.array([[0, 3, 0.5]]))[0]

    assert along_first_ray([0, 0], np.pi / 2) == pytest.approx(2.5)
    assert along_first_ray([0, 0], -np.pi / 2) == pytest.approx(-world.BOTTOM)
    assert along_first_ray([0, 0], 0) == world.SCAN_RANGE


def test_the_camera_shows_the_beacons_from_left_to_right():
    picture = world.camera(np.zeros(2), np.pi / 2, np.array([[0, 3, 0.8]]))
    red, green, blue = (np.nonzero((picture == colour).all(-1))[1].mean() for colour in world.GOAL_COLOURS)
    assert red < green < blue


def test_driving_into_an_obstacle_fails():
    env, done = gym.make(ROVER), False
    env.reset(seed=0)
    env.unwrapped.pose[2] = np.pi / 2
    while not done:
        _, reward, done, _, info = env.step(np.array([1, 0], np.float32))
    assert (reward, info) == (0, {"is_success": False, "collision": True})


def test_the_demonstrator_passes_on_both_sides_unsteadily():
    demos = record_in_memory(RecordSettings(episodes=60))
    assert np.mean([episode.labels["success"] for episode in demos]) > 0.9
    ahead = [episode.observations["odometry"] for episode in demos if episode.observations["goal"][0] == 1]
    on_the_left = [path[np.abs(path[:, 1] - 3).argmin(), 0] < 0 for path in ahead]
    assert 0.2 < np.mean(on_the_left) < 0.8
    assert min(np.diff(episode.actions[:, 1]).std() for episode in demos) > 0.05


def test_a_confused_demonstrator_reaches_a_wrong_goal():
    for episode in record_in_memory(RecordSettings(episodes=5, demonstrator_kwargs={"confusion": 1})):
        distances = np.hypot(*(world.GOALS - episode.observations["odometry"][-1, :2]).T)
        assert distances.min() < 1.5 and distances.argmin() != episode.observations["goal"][0]


def test_unseen_wordings_are_unseen():
    assert not set(WORDINGS["training"]) & set(WORDINGS["unseen"])
