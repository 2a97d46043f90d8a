# A cheap thaw of a large model: only the top third. One pass over the images fills the trunk cache
# for both phases.
shape: cosine
shape_over: phase
warmup_steps: 10
depth_decay: auto
phases:
  - {name: head, thaw: [head], solve: auto, epochs: 3, min_steps: 200, lr_scale: 5, views: 1}
  - {name: top third, thaw: ["top:33%"], epochs: 2, min_steps: 60, views: 1}
