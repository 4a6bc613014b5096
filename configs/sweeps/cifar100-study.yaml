# The 5 x 5 protocol of "Unlocking the Power of Rehearsal in Continual Learning", on a narrow network.
base: cifar100-cpu
seeds: [1, 2, 3, 4, 5]
baseline: concurrent
set:
  data.standardize: all
  # The paper trains for 30 epochs, and lowers the rate after 20.
  model.learning.epochs: 9
  model.learning.decay_at: [6]
conditions:
  clean: {}
  corrupted:
    data.corruptions: {1: [color_swap, gaussian_blur, rotation]}
variants:
  concurrent: {model.replay: Concurrent}
  cifar100-best: {config: cifar100-best}
  sequential: {model.replay: Sequential}
  hybrid: {}
  random split:
    model.replay:
      class_path: RandomSplit
      init_args: {similarity: GradientCosine, threshold: -0.1, max_reviews: 1}
