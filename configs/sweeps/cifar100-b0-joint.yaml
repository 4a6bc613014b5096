# The upper bound of the sweep cifar100-b0: its network and later tasks' recipe, on all classes at once.
base: cifar100-b0
seeds: [1]
set:
  trainer.precision: bf16-mixed
  model.learning.optimizer_args: {bfloat16: true}
variants:
  joint: {model.replay: Joint, model.objective: CrossEntropy, model.first_task: null}
