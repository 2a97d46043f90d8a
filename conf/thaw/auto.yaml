# Chooses each phase after the head from measurements. The two below are its first guesses, whose
# trunks are cached on the head's pass.
planner: auto
shape: cosine
shape_over: phase
warmup_steps: 5
depth_decay: auto
phases:
  - {name: head, thaw: [head], solve: auto, epochs: 3, min_steps: 200, lr_scale: 5, views: 1}
  - {name: top quarter, thaw: ["top:25%"], epochs: 1}
  - {name: top half, thaw: ["top:50%"], epochs: 1}
