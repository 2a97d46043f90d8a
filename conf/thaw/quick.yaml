# `gradual` in 225 steps whatever the data's size: a first look, and the quickstart's schedule.
defaults:
  - gradual
  - _self_

phases:
  - {name: head, thaw: [head], steps: 135, lr_scale: 5, views: 1}
  - {name: top half, thaw: ["top:50%"], steps: 25}
  - {name: all, thaw: [all], steps: 65, lr_scale: 0.5}
