# @package _global_
defaults:
  - override /data: torchvision
  - override /thaw: gradual

data:
  name: CIFAR10
  image_size: 128
  batch_size: 128
  validation_fraction: 0.1

train:
  label_smoothing: 0.1
  update_batchnorm: new
