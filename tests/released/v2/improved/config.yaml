# The settings of a cfg-policy run, format 2. This file is also a recipe.
demos:
- path: demos.zarr
  action: null
  rename: {}
  episodes: null
  exclude: null
  trim_idle: false
  stride: 1
  action_offset: 0
  weight: 1.0
  control_period: null
- demos.zarr
validation: 0
download: null
fill_missing_chunks: false
env: null
env_kwargs: {}
env_map: {}
out: null
init: unet
steps: 2
batch_size: 8
seed: 0
data:
  action: null
  rename: {}
  episodes: null
  exclude: null
  trim_idle: false
  stride: 1
  action_offset: 0
  weight: 1.0
  control_period: null
record:
  env: cfg_policy.envs:Rover-v0
  env_kwargs: {}
  demonstrator: null
  demonstrator_kwargs: {}
  episodes: null
  seed: 2000000
  max_steps: null
policy:
  inputs:
  - joints
  - mode
  goals: {}
  kinds: {}
  quality: advantage
  good_share: 0.3
  history: 2
  horizon: 4
  prefix: null
  action_kind: position
  relative: null
  absolute: []
  rotations: {}
  dropout: 0.1
  input_dropout: {}
  objective: flow
  backbone: unet
  width: 32
  depth: 1
  encoders: {}
  finetune: false
  text_encoder: sentence-transformers/all-MiniLM-L6-v2
  image_size: 96
  crop: 0.9
  input_noise: 0.0
  classifier: null
optimizer:
  learning_rate: 0.002
  pretrained_rate: 3.0e-05
  weight_decay: 0.05
  warmup: 0.03
  ema: 0.999
  discount: 0.87
  draws: null
trainer:
  accelerator: auto
  devices: 1
  precision: 32-true
  log_every: 50
  checkpoint_every: 500
control:
  guidance: 2.0
  guidance_interval:
  - 0.0
  - 1.0
  classifier_guidance: null
  absent: []
  steps: 8
  sampler: null
  replan_every: null
  lead: 1
  commit: null
  trust: 0.5
  continuity: true
evaluation:
  episodes: 100
  guidance: null
  control: null
  selection_episodes: 50
  parallel: 50
  workers: null
  max_steps: null
  videos: 2
  trace: null
  extent: null
wandb:
  project: null
  entity: null
  name: null
  group: null
  tags: []
  mode: disabled
