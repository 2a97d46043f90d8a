# Any timm model, as in model.name=efficientnet_b0.ra_in1k
library: timm
