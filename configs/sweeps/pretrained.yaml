# The preset on all of CIFAR-100 in 10 tasks, with two plainer readouts. No seed changes the last two's final accuracy.
base: pretrained
seeds: 1
variants:
  frozen:
    model.readout:
      - {class_path: Ridge, init_args: {random_features: 2000}}
      - {class_path: Ridge, init_args: {random_features: 0}}  # Or it would keep the 2000.
      - ClassMeans
