shape: cosine
warmup_steps: 20
depth_decay: auto
phases:
  - {name: linear probe, thaw: [head], epochs: 8, min_steps: 300, lr_scale: 5, refit_head: true}
