# @package _global_
# ResNet-18 on the handwritten digits that ship with scikit-learn.
defaults:
  - override /data: digits
  - override /thaw: quick

train:
  update_batchnorm: new
