# Task-IL with a corrupted task: what a review adds to distillation. TextureDistance picks the reviewed task.
base: cifar100-best
seeds: [1, 2, 3, 4, 5]
baseline: concurrent
set:
  data.standardize: all
  model.learning.epochs: 9
  model.learning.decay_at: [6]
  data.corruptions: {1: [color_swap, gaussian_blur, rotation]}
variants:
  concurrent: {}
  hybrid:
    model.replay: &hybrid {class_path: Hybrid, init_args: {similarity: TextureDistance, max_reviews: 1}}
  outlier first: {model.replay: *hybrid, model.replay.reviews: first}
  hybrid, then balanced review:
    model.replay: {class_path: BalancedReview, init_args: {strategy: *hybrid}}
  random split:
    model.replay: {class_path: RandomSplit, init_args: {similarity: TextureDistance, max_reviews: 1}}
