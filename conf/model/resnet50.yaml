library: timm
name: resnet50.a1_in1k
# These weights are large in magnitude, and need a higher rate than most.
lr: 1.5e-3
