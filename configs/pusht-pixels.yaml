# Push-T from the camera and the agent's position.
download: https://diffusion-policy.cs.columbia.edu/data/training/pusht.zip
env: gym_pusht/PushT-v0
env_kwargs: {obs_type: pixels_agent_pos}
env_map: {img: pixels, "state[:2]": agent_pos}
steps: 10000
data:
  control_period: 0.1
policy:
  inputs: [img, "state[:2]"]
  input_noise: 0.02
  action_kind: position
control:
  steps: 4
  replan_every: 4
  lead: 2
evaluation:
  episodes: 500
  selection_episodes: 100
  guidance: [1, 1.5]
