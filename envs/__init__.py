"""The embedded environments. `gymnasium.make("cfg_policy.envs:Rover-v0")` imports this and makes one."""

import gymnasium

gymnasium.register("Rover-v0", entry_point="cfg_policy.envs.rover:Rover", max_episode_steps=200)
gymnasium.register("MT10-v0", entry_point="cfg_policy.envs.mt10:MT10", max_episode_steps=500)
