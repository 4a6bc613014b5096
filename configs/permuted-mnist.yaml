# ER with 500 samples on Permuted MNIST, from "Dark Experience for General Continual Learning".
model:
  replay: Concurrent
  backbone:
    class_path: MLP
    init_args: {hidden: [100, 100]}
  init: xavier
  buffer:
    class_path: OnlineReservoir
    init_args: {capacity: 500}
  retrieval:
    class_path: Uniform
    init_args: {samples: 128}
  objective: CrossEntropy
  learning: {epochs: 1, batch_size: 128, lr: 0.2, momentum: 0, weight_decay: 0, decay_at: []}
data:
  source: mnist
  kind: permuted
  num_tasks: 20
  class_order: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  scenario: domain
  standardize: none
