# Half of these demonstrations end at a wrong goal. The policy learns from all, and is guided to the good ones.
record:
  episodes: 1000
  demonstrator_kwargs: {confusion: 0.5}
env: cfg_policy.envs:Rover-v0
steps: 4000
batch_size: 512
policy:
  inputs: [scan, odometry, goal]
  quality: success
  width: 128
  depth: 3
control:
  replan_every: 4
evaluation:
  episodes: 500
  selection_episodes: 100
  guidance: [{quality: 1}, {quality: 2}, {quality: 4}]
