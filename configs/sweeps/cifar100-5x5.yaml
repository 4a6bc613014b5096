# The 5 x 5 rows of "Unlocking the Power of Rehearsal in Continual Learning" at full size: 40 runs, which need a GPU.
seeds: 10
conditions:
  clean: {config: cifar100-5x5}
  corrupted: {config: cifar100-5x5-corrupt}
variants:
  concurrent: {model.replay: Concurrent}
  hybrid: {}
