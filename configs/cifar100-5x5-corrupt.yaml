# cifar100-5x5 with its second task corrupted.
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
  corruptions:
    1: [color_swap, gaussian_blur, rotation]
