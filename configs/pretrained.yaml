# Class-incremental learning with no buffer: ridge regression on random features of a frozen ImageNet ResNet-18, as in
# "RanPAC: Random Projections and Pre-trained Models for Continual Learning", without its first-task adaptation.
model:
  replay: Finetune
  backbone:
    class_path: Pretrained
    init_args: {name: timm/resnet18.a1_in1k, size: 128}
  freeze_backbone: true
  buffer:
    class_path: PerClass
    init_args: {samples: 0}
  objective: CrossEntropy
  readout:
    class_path: Ridge
    init_args: {random_features: 2000}
  learning: {epochs: 1}  # It trains the head, which the readout does not use.
data:
  source: cifar100
  scenario: class
