# One seed of the preset, in mixed precision, which halves its time on a CPU with bfloat16.
base: online-cifar100-scr
seeds: 1
variants:
  SCR 2000: {trainer.precision: bf16-mixed, model.evaluate: end}
