# The peer's schedule. Both finetuning-scheduler and finetune-app read this file.
0:
  params: [model.fc.*]
  max_transition_epoch: 2
1:
  params: [model.layer4.*]
  lr: 0.003
  max_transition_epoch: 4
2:
  params: [model.layer3.*]
  lr: 0.003
  max_transition_epoch: 6
3:
  params: [model.layer2.*, model.layer1.*, model.bn1.*, model.conv1.*]
  lr: 0.0003
  max_transition_epoch: 7
