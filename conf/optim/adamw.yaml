_target_: torch.optim.AdamW
lr: ${model.lr}
weight_decay: 0.01
