# @package _global_
# The best model for your photos in the time that you have, as in data.root=photos/ run.minutes=10
defaults:
  - override /model: auto
  - override /data: folder
  - override /thaw: auto

search:
  # Multiples of a convolutional network's stride. A ViT rounds them to whole patches.
  image_sizes: [64, 96, 128, 160, 224, 320]
  flip: true

train:
  label_smoothing: 0.1
  tie_margin: 1  # on a small validation split, a lucky score would keep a weaker model
  validate_every_epochs: 3  # a phase is at its best when it has annealed, and is scored then
