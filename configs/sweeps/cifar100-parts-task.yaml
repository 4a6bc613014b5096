# What each part of cifar100-task-il adds: every other variant leaves one out.
base: cifar100-task-il
seeds: [1, 2, 3]
set: {data.standardize: all}
variants:
  cifar100-task-il: {}
  no distillation: {model.objective: CrossEntropy}
  no herding: {model.buffer: {class_path: PerClass, init_args: {samples: 30}}}
  no Muon: {model.learning.optimizer: SGD}
  no one-cycle rate:
    model.learning.scheduler: null
    model.learning.scheduler_interval: epoch
    model.learning.decay_at: [9]
  no augmentation: {data.augment: false}
