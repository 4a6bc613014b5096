# CLS-ER with 500 samples on Split-MNIST, from "Learning Fast, Learning Slow".
model:
  replay: Concurrent
  backbone:
    class_path: MLP
    init_args: {hidden: [100, 100]}
  init: xavier
  outputs: all
  buffer:
    class_path: OnlineReservoir
    init_args: {capacity: 500}
  retrieval:
    class_path: Uniform
    init_args: {samples: 32}
  objective:
    class_path: CLSER
    init_args: {weight: 2.0, decays: [0.99, 0.99], rates: [1.0, 0.9]}
  learning: {epochs: 1, batch_size: 10, lr: 0.1, momentum: 0, weight_decay: 0, decay_at: []}
data:
  source: mnist
  num_tasks: 5
  class_order: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  scenario: class
  standardize: none
