# Table 1 of "Replay Concurrently or Sequentially?", three corrupted tasks. Full size: it needs a GPU.
# The network, buffer and recipes are the class defaults.
model:
  replay:
    class_path: Hybrid
    init_args:
      at_tasks: [5]
      similarity:
        class_path: GivenDissimilar
        init_args: {tasks: [1, 3]}
data:
  source: cifar100
  num_tasks: 10
  corruptions:
    1: [glass_blur]
    3: [rotation, color_swap]
    5: [elastic_transform, pixelate]
