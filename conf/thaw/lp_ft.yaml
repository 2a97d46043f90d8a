# Fit the head first, so that its random start does not distort the features.
shape: cosine
shape_over: phase
warmup_steps: 20
depth_decay: auto
phases:
  - {name: linear probe, thaw: [head], solve: auto, epochs: 3, min_steps: 200, lr_scale: 5, views: 1}
  - {name: fine-tune, thaw: [all], epochs: 3, min_steps: 150}
