# The comparison of cifar100-forgotten, with task labels. All three variants train about as many rows.
base: cifar100-task-il
seeds: [1, 2, 3, 4, 5]
baseline: concurrent
set:
  # A fifteenth epoch has 14,000 rows, and the most that ReviewForgotten's reviews can have is 13,500.
  model.learning.epochs: 15
variants:
  concurrent: {}
  hybrid:
    model.replay:
      class_path: Hybrid
      init_args: {similarity: GradientCosine, threshold: -0.1, max_reviews: 1}
  review forgotten: {model.replay: ReviewForgotten, model.learning.epochs: 14}
