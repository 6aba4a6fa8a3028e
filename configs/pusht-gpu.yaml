# The recipe pusht in fewer, larger steps, as suits a GPU.
download: https://diffusion-policy.cs.columbia.edu/data/training/pusht.zip
env: gym_pusht/PushT-v0
steps: 1500
batch_size: 2048
data:
  control_period: 0.1
policy:
  inputs: ["state[:2]", "state[2:]"]
  input_dropout: {"state[2:]": 0.1}
  input_noise: 0.02
  action_kind: position
control:
  steps: 4
  replan_every: 4
  lead: 2
evaluation:
  episodes: 500
  selection_episodes: 250
  guidance: [1, 1.5, 2]
