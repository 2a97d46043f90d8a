# Each phase anneals its own rate, so a good model exists at the end of every one.
shape: cosine
shape_over: phase
warmup_steps: 10
depth_decay: auto
phases:
  - {name: head, thaw: [head], solve: auto, epochs: 3, min_steps: 200, lr_scale: 5, views: 1}
  - {name: top half, thaw: ["top:50%"], epochs: 1, min_steps: 100}
  - {name: all, thaw: [all], epochs: 3, min_steps: 100, optional: true}
