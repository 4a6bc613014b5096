# The Split-MNIST table of "Dark Experience for General Continual Learning", with its settings.
base: online-mnist
seeds: 10
baseline: ER 500
variants:
  no replay: {model.replay: Finetune, model.buffer.capacity: 0, model.learning.lr: 0.03}
  ER 200: {model.buffer.capacity: 200, model.learning.lr: 0.01}
  ER 500: {}
  DER++ 200:
    model.buffer.capacity: 200
    model.retrieval.samples: 128
    model.learning.lr: 0.03
    model.objective: {class_path: DERPlusPlus, init_args: {alpha: 0.2, beta: 1.0, label_samples: 128}}
  DER++ 500:
    model.learning.lr: 0.03
    model.objective: {class_path: DERPlusPlus, init_args: {alpha: 1.0, beta: 0.5, label_samples: 10}}
  A-GEM 500:
    model.replay: Finetune
    model.buffer: {class_path: PerClass, init_args: {samples: 50}}
    model.update: {class_path: AGEM, init_args: {samples: 128}}
