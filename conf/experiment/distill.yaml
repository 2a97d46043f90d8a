# @package _global_
# A small model that learns from a trained one, as in
# distill.teacher=runs/big/model data.root=photos/ distill.unlabelled=more/ run.minutes=5
defaults:
  - override /model: mobilenetv3_small
  - override /data: folder
  - override /thaw: student

distill:
  teacher: ""  # stops the run until one is named

data:
  image_size: 128

train:
  tie_margin: 1  # on a small validation split, a lucky score would keep a weaker model
  validate_every_epochs: 4
