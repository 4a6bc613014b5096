# The error that linear-mnist's features leave with plenty of data. The theory takes it as its noise.
base: linear-mnist
seeds: [1000]
set: {model.ridge: null, data.num_tasks: 1, data.samples: 10000, data.flipped: 0, data.validation: 0.1}
variants:
  least squares:
    grid: {data.random_features: [260, 500, 2000]}
