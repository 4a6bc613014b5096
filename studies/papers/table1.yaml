# Two columns of Table 1 in "Replay Concurrently or Sequentially?", on torchvision's ResNet-18.
set:
  trainer.precision: bf16-mixed
  data.standardize: all
  model.backbone: {class_path: Imported, init_args: {path: studies.papers.fast_resnet.backbone}}
seeds: 1
conditions:
  no corruption: {config: table1-clean}
  3 corruptions: {config: table1-corrupt3}
variants:
  concurrent: {model.replay: Concurrent}
  hybrid: {}
