# What `cl-replay demo` runs: a few methods on scikit-learn's digits, with no task label and 10 kept images a class.
base: demo
seeds: 3
baseline: concurrent
set:
  data.scenario: class
  model.replay: Concurrent
  model.backbone: {class_path: MLP, init_args: {hidden: [100]}}
  model.review.lr: 0.01
variants:
  no replay: {model.replay: Finetune}
  concurrent: {}
  balanced review: {model.replay: BalancedReview}
  nearest mean: {model.readout: NearestMean}
  DER++: {model.objective: DERPlusPlus}
