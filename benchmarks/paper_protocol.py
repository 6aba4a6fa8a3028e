"""Push-T as the Diffusion Policy paper runs it: 90 demonstrations, the final weights, and its 50 starts.

python benchmarks/paper_protocol.py PUSHT_ZARR --seed 0
"""

import argparse
import tempfile

import gym_pusht  # noqa: F401
import gymnasium as gym
import numpy as np

from cfg_policy import evaluate, train

FIRST_START = 100_000


class PaperStarts(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        draw = np.random.RandomState(seed)
        pusher, block = [draw.randint(50, 450) for _ in range(2)], [draw.randint(100, 400) for _ in range(2)]
        state = np.array([*pusher, *block, draw.randn() * 2 * np.pi - np.pi])
        return self.env.reset(seed=seed, options={"reset_to_state": state})


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("demos")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=1500)
arguments = parser.parse_args()
chosen = np.random.default_rng(arguments.seed).choice(206, 90, replace=False).tolist()
with tempfile.TemporaryDirectory() as out:
    options = {"data.episodes": chosen, "control.guidance": 1.5, "validation": 0, "wandb.mode": "disabled"}
    run = train(
        "pusht",
        demos=arguments.demos,
        env=None,
        out=out,
        seed=arguments.seed,
        steps=arguments.steps,
        **options,
    )
print(evaluate(run.policy, lambda: PaperStarts(gym.make("gym_pusht/PushT-v0")), 50, FIRST_START))
