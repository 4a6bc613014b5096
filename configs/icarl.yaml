# "iCaRL: Incremental Classifier and Representation Learning", from its parts. It sets no data and no network, so
# put it after another config: --config cifar100-cpu --config icarl
# The paper's loss is a binary cross-entropy for each class; this one is softmax cross-entropy with distillation.
model:
  replay: Concurrent
  buffer:
    class_path: Herding
    init_args: {capacity: 2000}
  objective: LiveDistillation
  readout: NearestMean
data:
  scenario: class
