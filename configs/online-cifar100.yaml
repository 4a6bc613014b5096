# ER with 2,000 samples on Split-CIFAR-100, from "Supervised Contrastive Replay", by the head and by nearest mean.
model:
  replay: Concurrent
  backbone:
    class_path: ResNet18
    init_args: {width: 20}
  outputs: all
  buffer:
    class_path: OnlineReservoir
    init_args: {capacity: 2000}
  retrieval:
    class_path: Uniform
    init_args: {samples: 10, loss: sum}
  objective: CrossEntropy
  readout: [Head, NearestMean]
  learning: {epochs: 1, batch_size: 10, lr: 0.1, momentum: 0, weight_decay: 0, decay_at: []}
data:
  source: cifar100
  num_tasks: 10
  scenario: class
  standardize: none
