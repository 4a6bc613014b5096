# The Split-MNIST rows of "Learning Fast, Learning Slow", with its settings.
base: online-mnist-clser
seeds: 5
baseline: CLS-ER 500
variants:
  CLS-ER 200: {model.buffer.capacity: 200, model.retrieval.samples: 128, model.learning.lr: 0.03}
  CLS-ER 500: {}
