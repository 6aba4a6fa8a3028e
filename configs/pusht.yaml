# Push-T from the 5-number state, on the human demonstrations of the Diffusion Policy paper.
download: https://diffusion-policy.cs.columbia.edu/data/training/pusht.zip
env: gym_pusht/PushT-v0
steps: 6000
policy:
  inputs: [state]
  input_noise: 0.02
control:
  replan_every: 6
  lead: 1
evaluation:
  episodes: 500
  selection_episodes: 200
  guidance: [1, 1.5, 2, 3]
