# Class-IL: does a balanced review gain more than its further steps would as concurrent replay?
base: cifar100-cpu
seeds: [1, 2, 3, 4, 5]
baseline: concurrent
set:
  data.standardize: all
  data.scenario: class
  model.replay: Concurrent
  model.learning.epochs: 9
  model.learning.decay_at: [6]
variants:
  concurrent: {model.readout: [Head, NearestMean]}
  balanced review: {model.replay: BalancedReview, model.review.epochs: 3, model.review.lr: 0.003}
  # The reviews are 105 steps in all, and a tenth epoch is 112.
  as many steps: {model.learning.epochs: 10}
