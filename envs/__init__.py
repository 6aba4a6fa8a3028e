"""The embedded environment. `gymnasium.make("cfg_policy.envs:Rover-v0")` imports this and makes it."""

import gymnasium

gymnasium.register("Rover-v0", entry_point="cfg_policy.envs.rover:Rover", max_episode_steps=200)
