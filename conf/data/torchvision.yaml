source: torchvision
