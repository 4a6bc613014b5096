# What bfloat16 costs in accuracy: the demo's narrow ResNet-18 on the digits, with no task label.
base: demo
seeds: 3
set: {model.replay: Concurrent, data.scenario: class, model.learning.epochs: 3, model.learning.decay_at: [2]}
variants:
  full precision: {}
  bf16-mixed: {trainer.precision: bf16-mixed}
