_target_: torch.optim.AdamW
# auto takes the rate that was measured for the family of the weights.
lr: auto
weight_decay: 0.01
