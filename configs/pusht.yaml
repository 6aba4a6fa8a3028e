# Push-T from the 5-number state, on the human demonstrations of the Diffusion Policy paper.
download: https://diffusion-policy.cs.columbia.edu/data/training/pusht.zip
env: gym_pusht/PushT-v0
# Longer training lowers the loss, and the success with it.
steps: 2500
data:
  control_period: 0.1
policy:
  # The pusher and the block are separate inputs, each dropped by itself. As one, the policy stalled more often.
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
