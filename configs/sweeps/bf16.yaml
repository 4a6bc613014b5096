# What bfloat16 costs in accuracy: the demo's narrow ResNet-18 on the digits, with no task label.
base: demo
seeds: 5
set: {data.standardize: all, model.replay: Concurrent, data.scenario: class, model.reestimate_batch_norm: false}
variants:
  full precision: {}
  bf16-mixed: {trainer.precision: bf16-mixed}
