# @package _global_
# ResNet-18 on the handwritten digits that ship with scikit-learn.
defaults:
  - override /model: resnet18
  - override /data: digits
  - override /thaw: quick

train:
  update_batchnorm: new
