# The pretrained weights stay frozen. Small adapters learn beside them, and are merged on export.
shape: cosine
shape_over: phase
warmup_steps: 10
depth_decay: auto
phases:
  - {name: head, thaw: [head], solve: auto, epochs: 3, min_steps: 200, lr_scale: 5, views: 1}
  - {name: adapters, thaw: [lora], epochs: 2, min_steps: 60, lr_scale: 5}
