# wandb sweep examples/wandb_sweep.yaml, then: wandb agent ENTITY/PROJECT/SWEEP_ID
method: bayes
metric: {name: best/accuracy, goal: maximize}
parameters:
  optim.lr: {distribution: log_uniform_values, min: 0.0001, max: 0.003}
  thaw.depth_decay: {values: [0.1, 0.3, 1.0]}
  train.label_smoothing: {values: [0.0, 0.1]}
program: finetune_app
command:
  - ${env}
  - torchrun
  - --standalone
  - --nproc-per-node=2
  - -m
  - ${program}
  - +experiment=quickstart
  - ${args}
