# @package _global_
# Your own photos, as in data.root=photos/
defaults:
  - override /data: folder

thaw:
  least_gain: 0.15  # the first layers are worth their time only where the features did not suit

train:
  label_smoothing: 0.1
  update_batchnorm: new
