# @package _global_
# Your own photos, as in data.root=photos/
defaults:
  - override /model: resnet18
  - override /data: folder

train:
  label_smoothing: 0.1
  update_batchnorm: new
