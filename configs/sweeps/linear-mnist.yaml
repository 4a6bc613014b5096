# When does each plan beat concurrent replay? Over the model's size, and how many digits task 1 flips.
base: linear-mnist
seeds: 5
baseline: concurrent
variants:
  concurrent: {}
  sequential: {model.replay: Sequential}
  hybrid: &hybrid
    model.replay: Hybrid
    model.replay.similarity: {class_path: GivenDissimilar, init_args: {tasks: [1]}}
  outlier first: {<<: *hybrid, model.replay.reviews: first}
  outlier never: {<<: *hybrid, model.replay.reviews: never}
  ridge: {model.ridge: 100}
conditions:
  260 features, 0 flipped: {data.random_features: 260, data.flipped: 0}
  260 features, 10 flipped: {data.random_features: 260, data.flipped: 10}
  2000 features, 0 flipped: {data.random_features: 2000, data.flipped: 0}
  2000 features, 10 flipped: {data.random_features: 2000, data.flipped: 10}
