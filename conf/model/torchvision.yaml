# Any torchvision classifier, as in model.name=resnet50.IMAGENET1K_V2
library: torchvision
