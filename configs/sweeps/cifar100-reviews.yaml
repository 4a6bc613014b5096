# What could make hybrid replay win on the corrupted 5 x 5 protocol. TextureDistance picks the reviewed task.
base: cifar100-cpu
seeds: [1, 2, 3]
baseline: concurrent
set:
  data.standardize: all
  # The paper trains for 30 epochs, and lowers the rate after 20.
  model.learning.epochs: 9
  model.learning.decay_at: [6]
  data.corruptions: {1: [color_swap, gaussian_blur, rotation]}
  model.replay:
    class_path: Hybrid
    init_args: {similarity: TextureDistance, threshold: -0.3, max_reviews: 1}
variants:
  concurrent: {model.replay: Concurrent}
  hybrid: {}
  10 times the rate: {model.review.lr: 0.01}
  a fifth of the epochs: {model.review.epochs: 6}
  BatchNorm re-estimated: {model.reestimate_batch_norm: true}
