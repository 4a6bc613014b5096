# The 5 x 5 rows of "Unlocking the Power of Rehearsal in Continual Learning", on torchvision's ResNet-18.
set:
  data.standardize: all
  model.backbone: {class_path: Imported, init_args: {path: studies.papers.fast_resnet.backbone}}
seeds: 5
conditions:
  corrupted: {config: cifar100-5x5-corrupt}
  clean: {config: cifar100-5x5, trainer.precision: bf16-mixed}
variants:
  concurrent: {model.replay: Concurrent}
  hybrid: {}
