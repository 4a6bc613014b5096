# Table 1 of "Replay Concurrently or Sequentially?", no corruption. Full size: it needs a GPU.
# The network, buffer and recipes are the class defaults.
model:
  replay:
    class_path: Hybrid
    init_args:
      at_tasks: [5]
      # Review the least similar old task, whatever its score.
      similarity: GradientCosine
      threshold: 1.0
      max_reviews: 1
data:
  source: cifar100
  num_tasks: 10
