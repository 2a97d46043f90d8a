# `gradual` for a model that has much to learn from a teacher: longer, and at higher rates.
# Most steps go to the top half, whose cached trunk makes them three times as cheap.
defaults:
  - gradual
  - _self_

phases:
  - {name: head, thaw: [head], solve: auto, epochs: 3, min_steps: 200, lr_scale: 5, views: 1}
  - {name: top half, thaw: ["top:50%"], epochs: 12, min_steps: 320, lr_scale: 6, views: 4}
  - {name: all, thaw: [all], epochs: 2, min_steps: 40, lr_scale: 1.5}
