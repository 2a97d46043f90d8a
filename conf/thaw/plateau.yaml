# A phase ends when the validation loss stops falling, or at its cap in epochs.
warmup_steps: 20
depth_decay: auto
min_delta: 0.002
phases:
  - {name: head, thaw: [head], solve: auto, patience: 2, epochs: 20, min_steps: 100, lr_scale: 3}
  - {name: top quarter, thaw: ["top:25%"], patience: 2, epochs: 10, restore_best: true, lr_scale: 0.5}
  - {name: top half, thaw: ["top:50%"], patience: 2, epochs: 10, restore_best: true, lr_scale: 0.25}
  - {name: all, thaw: [all], patience: 2, epochs: 10, restore_best: true, lr_scale: 0.1}
