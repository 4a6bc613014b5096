# The last column of the table1 sweep, on cifar100-cpu's narrow network.
base: table1-corrupt3
seeds: [1, 2, 3]
set:
  data.standardize: all
  # The paper trains for 30 epochs, and lowers the rate after 20.
  model.learning.epochs: 3
  model.learning.decay_at: [2]
  model.backbone:
    class_path: ResNet18
    init_args: {width: 16, stem: 3x3-stride2}
variants:
  concurrent: {model.replay: Concurrent}
  hybrid: {}
