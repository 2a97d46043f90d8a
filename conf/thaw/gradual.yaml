shape: cosine
shape_over: phase
warmup_steps: 10
phases:
  - {name: head, thaw: [head], epochs: 5, lr_scale: 5, views: 1}
  - {name: top half, thaw: ["top:50%"], epochs: 2}
  - {name: all, thaw: [all], epochs: 1, lr_scale: 0.2}
