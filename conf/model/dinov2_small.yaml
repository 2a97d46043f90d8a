# @package _global_
defaults:
  - override /thaw: top

model:
  library: huggingface
  name: facebook/dinov2-small
