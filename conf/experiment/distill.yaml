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
  image_size: 160

train:
  select: loss  # on a few held-out images, a lucky accuracy would keep a weaker model
  validate_every_epochs: 50  # a phase is at its best when it has annealed, and is scored then
