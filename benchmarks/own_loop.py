"""Scores a Push-T policy in a plain loop of `controller.act`, with no other part of the library.

python benchmarks/own_loop.py RUN
"""

import argparse

import gym_pusht  # noqa: F401
import gymnasium as gym
import numpy as np
from tqdm import trange

from cfg_policy import Controller, Policy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("--seed", type=int, default=10_000)
parser.add_argument("--episodes", type=int, default=500)
arguments = parser.parse_args()

env, controller = gym.make("gym_pusht/PushT-v0"), Controller(Policy.load(arguments.run))
outcomes = []
for seed in trange(arguments.seed, arguments.seed + arguments.episodes):
    observation, info = env.reset(seed=seed)
    controller.reset(seed=seed)
    score, done = 0.0, False
    while not done:
        observation, reward, terminated, truncated, info = env.step(controller.act(observation))
        score, done = max(score, float(reward)), terminated or truncated
    outcomes.append((score, info["is_success"]))
means, errors = np.mean(outcomes, 0), 1.96 * np.std(outcomes, 0) / np.sqrt(len(outcomes))
print(f"score {means[0]:.3f} +/- {errors[0]:.3f}, success {means[1]:.1%} +/- {errors[1]:.1%}")
