# Meta-World's ten arm tasks, from 50 scripted demonstrations each. Needs the `metaworld` extra.
record:
  env: cfg_policy.envs:MT10-v0
  episodes: 500
env: cfg_policy.envs:MT10-v0
steps: 4000
policy:
  inputs: [state, task]
control:
  steps: 4
evaluation:
  episodes: 500
  selection_episodes: 100
  guidance: [1, 1.5]
