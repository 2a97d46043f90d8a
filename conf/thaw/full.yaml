# Everything at once, under a random head: for training from scratch, and as a baseline.
shape: cosine
warmup_steps: 20
depth_decay: auto
phases:
  - {name: all, thaw: [all], epochs: 3, min_steps: 100}
