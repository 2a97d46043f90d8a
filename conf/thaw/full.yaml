shape: cosine
warmup_steps: 20
depth_decay: 0.3
phases:
  - {name: all, thaw: [all], epochs: 4, min_steps: 100}
