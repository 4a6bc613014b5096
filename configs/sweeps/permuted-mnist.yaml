# The Permuted MNIST column of "Dark Experience for General Continual Learning", with its settings.
base: permuted-mnist
seeds: 5
baseline: ER 500
variants:
  no replay: &alone {model.replay: Finetune, model.buffer.capacity: 0}
  online EWC:
    <<: *alone
    model.learning.lr: 0.1
    # The published 0.7 is for a penalty with no factor of a half.
    model.objective: {class_path: EWC, init_args: {weight: 1.4, decay: 1.0, fisher: weighted}}
  SI:
    <<: *alone
    model.learning.lr: 0.1
    model.objective: {class_path: SI, init_args: {weight: 0.5, damping: 1.0}}
    trainer.gradient_clip_val: 1.0
    trainer.gradient_clip_algorithm: value
  ER 500: {}
  DER++ 500:
    model.objective: {class_path: DERPlusPlus, init_args: {alpha: 1.0, beta: 1.0, label_samples: 128}}
