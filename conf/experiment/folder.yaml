# @package _global_
# Your own photos, as in data.root=photos/
defaults:
  - override /data: folder

thaw:
  least_gain: 0.15  # the first layers are worth their time only where the features did not suit

train:
  label_smoothing: 0.1
  tie_margin: 1  # or a lucky score would put a short thaw before a better fitted head
  update_batchnorm: new
