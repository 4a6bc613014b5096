# What each part of cifar100-class-il adds: every other variant leaves one out.
base: cifar100-class-il
seeds: [1, 2, 3]
set: {data.standardize: all}
variants:
  cifar100-class-il: {}
  no distillation: {model.objective: BalancedSoftmax}
  no balanced softmax: {model.objective: LiveDistillation}
  no herding: {model.buffer: {class_path: PerClass, init_args: {samples: 30}}}
  no Muon: {model.learning.optimizer: SGD}
  no augmentation: {data.augment: false}
