# @package _global_
defaults:
  - override /thaw: lp_ft  # its depth decay spares the first blocks better than freezing does

model:
  library: huggingface
  name: facebook/dinov2-small
