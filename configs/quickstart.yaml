# The rover learns to reach the goal that it is told, from its range scan and odometry. Needs no download.
record:
  episodes: 500
env: cfg_policy.envs:Rover-v0
steps: 2500
batch_size: 512
policy:
  inputs: [scan, odometry, goal]
  width: 128
  depth: 3
control:
  replan_every: 4
evaluation:
  episodes: 200
  selection_episodes: 100
  guidance: [{goal: 0}, {goal: 1}, {goal: 2}, {goal: 4}]
  trace: odometry[:2]
  extent: [-5.5, 5.5, -1, 10]
