# The rover drives by its camera alone.
record:
  episodes: 400
  env_kwargs: {camera: true}
env: cfg_policy.envs:Rover-v0
env_kwargs: {camera: true}
steps: 2000
policy:
  inputs: [camera, goal]
  width: 128
  depth: 3
evaluation:
  episodes: 500
  selection_episodes: 100
  guidance: [{goal: 1}, {goal: 2}, {goal: 4}]
