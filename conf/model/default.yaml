# ResNet-18. With model.weights the name stays open, as a model folder names its own model.
library: timm
name: ${default_model:${.weights}}
