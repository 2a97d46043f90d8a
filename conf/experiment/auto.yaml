# @package _global_
# The best model for your photos in the time that you have, as in data.root=photos/ run.minutes=10
defaults:
  - override /model: auto
  - override /data: folder
  - override /thaw: auto

search:
  # Multiples of 14, and 112 and 224 of 16 too, so that they suit a ViT's patches.
  image_sizes: [56, 112, 168, 224, 336]
  flip: true

train:
  label_smoothing: 0.1
  update_batchnorm: new
  validate_every_epochs: 3  # a phase is at its best when it has annealed, and is scored then
