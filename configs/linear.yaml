# Linear regression in the setting of Figure 2 of "Replay Concurrently or Sequentially?".
model:
  class_path: cl_replay.training.Regressor
  init_args:
    replay: Concurrent
    buffer:
      class_path: TaskBalanced
      init_args: {capacity: 24}
data:
  class_path: cl_replay.data.RegressionStream
  init_args:
    num_tasks: 5
    dim: 500
    samples: 24
    truths:
      class_path: EqualGaps
      init_args: {gap: 1.0}
trainer:
  accelerator: cpu
