# Does a balanced review add to the sweep cifar100-b0?
base: cifar100-b0
seeds: [1, 2]
baseline: cifar100-b0
set:
  trainer.precision: bf16-mixed
  model.first_task.optimizer_args: {bfloat16: true}
  model.learning.optimizer_args: {bfloat16: true}
variants:
  cifar100-b0: {}
  balanced review: {model.replay: BalancedReview}
