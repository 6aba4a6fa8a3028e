# A W&B sweep of dropout by guidance, over three seeds. Run `wandb sweep` on this file, then `wandb agent`.
# A parameter's name is a flag of `cfg-policy train`.
method: grid
metric: {name: eval/success_rate, goal: maximize}
parameters:
  policy.dropout: {values: [0.02, 0.1, 0.4]}
  control.guidance: {values: [1, 2, 4]}
  seed: {values: [0, 1, 2]}
command: ["${env}", cfg-policy, train, quickstart, "${args}"]
