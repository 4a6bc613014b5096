# cifar100-5x5 with a ResNet-18 narrow enough for two CPU cores.
model:
  replay:
    class_path: Hybrid
    init_args: {similarity: GradientCosine, threshold: -0.1, max_reviews: 1}
  objective: CrossEntropy
  backbone:
    class_path: ResNet18
    init_args: {width: 16, stem: 3x3-stride2}
  buffer:
    class_path: PerClass
    init_args: {samples: 30}
  review: {decay: 0.5}
data:
  source: cifar100
  num_tasks: 5
  classes_per_task: 5
