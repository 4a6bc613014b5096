# wandb sweep docs/examples/wandb_sweep.yaml, and then the `wandb agent` command that it prints.
project: cl-replay
method: random
run_cap: 20
metric: {name: acc, goal: maximize}
parameters:
  model.learning.lr: {distribution: log_uniform_values, min: 0.003, max: 0.3}
  model.replay: {values: [Concurrent, Sequential]}
  trainer.gradient_clip_val: {values: [null, 1.0]}
# With a validation split, `acc` is measured on that, and the test set stays unseen.
command: [cl-replay, fit, --config=demo, --data.validation=0.2, --wandb, "${args}"]
