# The standard class-incremental methods on the 5 x 5 protocol, each with 30 samples a class in memory. None is tuned.
base: cifar100-cpu
seeds: [1, 2]
baseline: concurrent
set:
  data.standardize: all
  data.scenario: class
  model.replay: Concurrent
  model.learning.epochs: 9
  model.learning.decay_at: [6]
  model.reestimate_batch_norm: false
variants:
  concurrent: {model.readout: [Head, NearestMean]}
  balanced review: {model.replay: BalancedReview, model.review.epochs: 3, model.review.lr: 0.003}
  iCaRL:
    model.buffer: {class_path: Herding, init_args: {per_class: 30}}
    model.objective: LiveDistillation
    model.readout: NearestMean
  A-GEM: {model.replay: Finetune, model.update: AGEM, model.update.samples: 128, model.update.projects: gradient}
  A-GEM, no momentum:
    {model.replay: Finetune, model.update: AGEM, model.update.samples: 128, model.learning.momentum: 0}
  GDumb: {model.replay: GDumb}
