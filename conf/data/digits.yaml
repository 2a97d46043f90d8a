# @package _global_
data:
  source: digits
  image_size: 64

# A mirrored or tightly cropped digit is another digit.
augment:
  flip: false
  min_area: 0.85
  max_aspect: 1.1
  rotate: 8
