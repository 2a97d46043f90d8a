library: timm
name: resnet18.a1_in1k
# These weights are large in magnitude, and take ten times the usual rate.
lr: 1e-3
