# The rover drives by its camera alone.
record:
  episodes: 1000
  env_kwargs: {camera: true}
env: cfg_policy.envs:Rover-v0
env_kwargs: {camera: true}
steps: 4000
policy:
  inputs: [camera, goal]
  input_dropout: {goal: 0.2}
  backbone: mlp
  prefix: 0
  width: 128
  depth: 3
control:
  replan_every: 4
evaluation:
  episodes: 500
  selection_episodes: 100
  guidance: [{goal: 1}, {goal: 2}, {goal: 4}]
