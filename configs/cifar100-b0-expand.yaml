# The tasks and memory of cifar100-b0 (PyCIL's B0 Inc10), with a network that gains a branch for each task.
model:
  replay: Concurrent
  backbone:
    class_path: ResNet7
    init_args: {stem: 3x3-pool}
  buffer:
    class_path: Herding
    init_args: {capacity: 2000}
  objective: [BalancedSoftmax, DynamicExpansion, Distillation]
  first_task:
    epochs: 20
    batch_size: 64
    optimizer: ConvMuon
    lr: 0.1
    weight_decay: 5.0e-4
    scheduler: OneCycleLR
    scheduler_interval: step
  learning:
    epochs: 15
    batch_size: 64
    optimizer: ConvMuon
    lr: 0.08
    weight_decay: 5.0e-4
    scheduler: OneCycleLR
    scheduler_interval: step
data:
  source: cifar100
  scenario: class
  classes_per_task: [10, 10, 10, 10, 10, 10, 10, 10, 10, 10]
  # NumPy's permutation(100) after seed(1993).
  class_order:
    [68, 56, 78, 8, 23, 84, 90, 65, 74, 76, 40, 89, 3, 92, 55, 9, 26, 80, 43, 38, 58, 70, 77, 1, 85, 19, 17,
     50, 28, 53, 13, 81, 45, 82, 6, 59, 83, 16, 15, 44, 91, 41, 72, 60, 79, 52, 20, 10, 31, 54, 37, 95, 14,
     71, 96, 98, 97, 2, 64, 66, 42, 22, 35, 86, 24, 34, 87, 21, 99, 0, 88, 27, 18, 94, 11, 12, 47, 25, 30, 46,
     62, 69, 36, 61, 7, 63, 75, 5, 32, 4, 51, 48, 73, 93, 39, 67, 29, 49, 57, 33]
  mean: [0.5071, 0.4867, 0.4408]
  std: [0.2675, 0.2565, 0.2761]
  augment:
    - {class_path: RandomCrop, init_args: {size: 32, padding: 2}}
    - RandomHorizontalFlip
