# cifar100-best and cifar100-cpu as they ship, at the paper's 30 epochs, against plain concurrent replay.
seeds: [1, 2, 3, 4, 5]
set: {data.standardize: all}
variants:
  concurrent: {config: cifar100-cpu, model.replay: Concurrent}
  cifar100-best: {config: cifar100-best}
  hybrid: {config: cifar100-cpu}
