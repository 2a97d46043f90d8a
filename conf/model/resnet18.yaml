library: timm
name: resnet18.a1_in1k
