# The rehearsal row of Split-MNIST in "Re-evaluating Continual Learning Scenarios" (Hsu et al., 2018).
model:
  replay: Concurrent
  backbone: MLP
  buffer:
    class_path: TaskBalanced
    init_args: {capacity: 1100}
  learning:
    epochs: 4
    optimizer: Adam
    lr: 0.001
    weight_decay: 0
    decay_at: []
    keep_optimizer_state: true
    mixing: repeat
data:
  source: mnist
  num_tasks: 5
  class_order: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  pad_to: 32
