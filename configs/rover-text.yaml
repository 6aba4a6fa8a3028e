# The rover is told its goal in words. Needs the `pretrained` extra.
# To try new wordings: cfg-policy eval RUN --env_kwargs '{wordings: unseen}'
record:
  episodes: 500
  env_kwargs: {wordings: training}
env: cfg_policy.envs:Rover-v0
env_kwargs: {wordings: training}
steps: 2500
batch_size: 512
policy:
  inputs: [scan, odometry, instruction]
  backbone: mlp
  prefix: 0
  width: 128
  depth: 3
control:
  replan_every: 4
evaluation:
  episodes: 500
  selection_episodes: 100
  guidance: [{instruction: 1}, {instruction: 2}, {instruction: 4}]
