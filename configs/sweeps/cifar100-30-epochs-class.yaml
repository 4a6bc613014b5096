# Concurrent replay without task labels, with the papers' recipe at its 30 epochs.
seeds: [1, 2, 3, 4, 5]
set: {data.standardize: all}
variants:
  papers' concurrent:
    config: cifar100-cpu
    data.scenario: class
    model.replay: Concurrent
    model.readout: [Head, NearestMean]
