# In 30% of these demonstrations the goal label is wrong. Guidance on the goal undoes much of the harm.
record:
  episodes: 1500
  demonstrator_kwargs: {confusion: 0.3}
env: cfg_policy.envs:Rover-v0
steps: 3000
batch_size: 512
policy:
  inputs: [scan, odometry, goal]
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
  guidance: [{goal: 1}, {goal: 2}, {goal: 4}, {goal: 8}]
  trace: odometry[:2]
  extent: [-5.5, 5.5, -1, 10]
