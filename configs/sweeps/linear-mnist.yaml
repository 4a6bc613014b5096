# When does each plan beat concurrent replay? Over the model's size, and whether task 1 has the opposite targets.
base: linear-mnist
set: {model.ridge: null} # The exact theory has no ridge, so only the last variant has one.
seeds: 10
select: true
baseline: concurrent
variants:
  concurrent: {}
  sequential: {model.replay: Sequential}
  hybrid: &hybrid
    model.replay: Hybrid
    model.replay.similarity: {class_path: GivenDissimilar, init_args: {tasks: [1]}}
  outlier first: {<<: *hybrid, model.replay.reviews: first}
  outlier never: {<<: *hybrid, model.replay.reviews: never}
  ridge:
    grid: {model.ridge: [100, 300, 1000, 3000, 10000]}
conditions:
  260 features, tasks agree: {data.random_features: 260, data.flipped: 0}
  500 features, tasks agree: {data.random_features: 500, data.flipped: 0}
  2000 features, tasks agree: {data.random_features: 2000, data.flipped: 0}
  260 features, task 1 flipped: {data.random_features: 260, data.flipped: 10}
  500 features, task 1 flipped: {data.random_features: 500, data.flipped: 10}
  2000 features, task 1 flipped: {data.random_features: 2000, data.flipped: 10}
