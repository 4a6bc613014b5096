# The linear setting on real inputs: MNIST through random ReLU features, with 25 stored samples of each old task.
model:
  class_path: cl_replay.training.Regressor
  init_args:
    replay: Concurrent
    ridge: 3000 # The best of 100 to 10,000 on held-out training images, with the seeds 1000 and 1001.
    buffer:
      class_path: PerClass
      init_args: {samples: 25}
data:
  class_path: cl_replay.data.ImageRegression
  init_args: {source: mnist, num_tasks: 5, samples: 100, random_features: 500, outliers: [1], flipped: 10}
trainer:
  accelerator: cpu
