_target_: torch.optim.AdamW
# 1.5e-3 for timm's a1 ResNet weights, and 1e-4 for any others.
lr: ${adamw_rate:${model.name},${model._target_}}
weight_decay: 0.01
