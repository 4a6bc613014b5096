# The preset in mixed precision, which is quicker on a CPU with bfloat16.
base: cifar100-b0-expand
seeds: [1, 2]
set:
  trainer.precision: bf16-mixed
  model.first_task.optimizer_args: {bfloat16: true}
  model.learning.optimizer_args: {bfloat16: true}
variants:
  cifar100-b0-expand: {}
