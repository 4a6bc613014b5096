# Rows of the Split-CIFAR-100 table of "Supervised Contrastive Replay", with its settings.
base: online-cifar100
seeds: 3
baseline: ER 1000
set:
  model.evaluate: end  # The table has only the final accuracy.
variants:
  ER 1000: {model.buffer.capacity: 1000}
  ER 2000: {}
  MIR 1000:
    model.buffer.capacity: 1000
    model.retrieval: {class_path: MIR, init_args: {samples: 10, loss: sum, candidates: 50}}
