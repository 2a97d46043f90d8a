library: timm
name: resnet50.a1_in1k
