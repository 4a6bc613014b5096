# The CIFAR-100 protocol of "Unlocking the Power of Rehearsal in Continual Learning". It needs a GPU.
model:
  replay:
    class_path: Hybrid
    init_args: {similarity: GradientCosine, threshold: -0.1, max_reviews: 1}
  buffer:
    class_path: PerClass
    init_args: {samples: 30}
  review: {decay: 0.5}
data:
  source: cifar100
  num_tasks: 5
  classes_per_task: 5
