# For images that look unlike the pretraining photos but show the same kinds of things:
# adapt the first layers, and leave the middle alone.
shape: cosine
shape_over: phase
warmup_steps: 20
depth_decay: auto
phases:
  - {name: head, thaw: [head], solve: auto, epochs: 4, min_steps: 200, lr_scale: 5, views: 1}
  - {name: first layers, thaw: [stem, "bottom:25%"], epochs: 3, min_steps: 100}
