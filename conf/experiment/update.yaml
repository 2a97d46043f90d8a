# @package _global_
# Teach a trained model new images and new classes, as in
# model.weights=runs/v1 data.root=new_photos/ run.minutes=5
defaults:
  - override /data: folder
  - override /thaw: auto

model:
  update: true

train:
  label_smoothing: 0.1
  tie_margin: 1  # on a small validation split, a lucky score would keep a weaker model
  validate_every_epochs: 3  # a phase is at its best when it has annealed, and is scored then
