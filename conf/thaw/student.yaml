# `gradual` for a model that has much to learn from a teacher: longer, and at higher rates.
defaults:
  - gradual
  - _self_

phases:
  - {name: head, thaw: [head], solve: auto, epochs: 3, min_steps: 200, lr_scale: 5, views: 1}
  - {name: top half, thaw: ["top:50%"], epochs: 4, min_steps: 100, lr_scale: 5}
  - {name: all, thaw: [all], epochs: 20, min_steps: 500, lr_scale: 4}
