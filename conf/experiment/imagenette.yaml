# @package _global_
defaults:
  - override /data: torchvision
  - override /thaw: gradual

data:
  name: Imagenette
  args: {size: 320px}
  batch_size: 64

train:
  label_smoothing: 0.1
  update_batchnorm: new
