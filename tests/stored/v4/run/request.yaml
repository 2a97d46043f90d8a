format_version: 4
seed: 0
precision: fp32
run:
  dir: run
  max_steps: 5
  minutes: null
  threads: null
task:
  name: single_label
model:
  library: timm
  name: null
  _target_: support.nets.Net
  pretrained: true
  weights: null
  args:
    batchnorm: true
    width: 2
  head_type: auto
  tile_size: null
  stages: {}
  ignore_weights: []
  thaw_fixed: false
  lora:
    rank: 8
    alpha: 16.0
    layers: []
search:
  models: []
  image_sizes: []
  flip: false
wrap:
  policy: stages
  min_parameters: 1000000
engine:
  name: auto
  sharding: full
  shard_size: null
  keep_frozen: auto
  communication: auto
  cpu_offload: false
  activation_checkpointing: false
  compile: false
thaw:
  phases:
  - name: null
    thaw:
    - head
    freeze: []
    steps: 2
    epochs: null
    until_epoch: null
    min_steps: 1
    patience: null
    lr: null
    lr_scale: 1.0
    optional: false
    restore_best: false
    optim: null
    views: null
    solve: 'false'
    refit_head: false
  - name: null
    thaw:
    - layer3
    freeze: []
    steps: 4
    epochs: null
    until_epoch: null
    min_steps: 1
    patience: null
    lr: null
    lr_scale: 1.0
    optional: false
    restore_best: false
    optim: null
    views: null
    solve: 'false'
    refit_head: false
  - name: null
    thaw:
    - all
    freeze: []
    steps: 2
    epochs: null
    until_epoch: null
    min_steps: 1
    patience: null
    lr: null
    lr_scale: 1.0
    optional: false
    restore_best: false
    optim: null
    views: null
    solve: 'false'
    refit_head: false
  planner: fixed
  least_gain: null
  file: null
  stretch: 1.0
  shape: cosine
  shape_over: phase
  warmup_steps: 2
  depth_decay: auto
  monitor: loss
  min_delta: 0.0
  max_epochs: 10
  audit: true
optim:
  _target_: torch.optim.AdamW
  lr: 0.01
  weight_decay: 0.01
  eps: 0.001
data:
  source: folder
  root: photos
  name: null
  args: {}
  labels: null
  validation_labels: null
  test_labels: null
  more_labels: null
  file_column: null
  label_column: null
  column_kinds: {}
  split_column: null
  group_column: null
  group_pattern: null
  group_look_alikes: false
  header: true
  encoding: utf-8
  label_separator: null
  empty_labels: auto
  decimal: auto
  plain_labels: false
  label_case: check
  ignore_labels: []
  exclude: []
  image_size: 16
  fit: auto
  bands: null
  value_range: auto
  mean: null
  std: null
  batch_size: 4
  validation_fraction: 0.2
  folds: null
  fraction: null
  decode: auto
  skip_unreadable: false
  workers: null
augment:
  min_area: auto
  max_aspect: auto
  flip: auto
  rotate: 0.0
  jitter: auto
  views: null
train:
  accumulate: 1
  clip_norm: null
  select: auto
  refit: auto
  tie_margin: 0.0
  label_smoothing: 0.0
  class_weights: auto
  mixup: 0.0
  update_batchnorm: thawed
  sync_batchnorm: false
  max_skipped: 10
  validate_every_epochs: 1.0
  log_every_steps: 10
distill:
  teacher: null
  unlabelled: null
  images: null
  label_weight: 1.0
  trust_code: false
cache:
  dir: cache
  max_gb: 20.0
  trunk: auto
  views: 2
checkpoint:
  every_steps: 1000
  every_minutes: 10.0
  keep: 1
tracker:
  name: none
  project: finetune-app
  entity: null
  group: null
  tags: []
  offline: false
  timeout: 30.0
  system_metrics: false
  upload_model: false
  upload_images: false
