# The nine Split-MNIST cells of "Re-evaluating Continual Learning Scenarios" (Hsu et al., 2018).
base: split-mnist
seeds: 5
set: {data.standardize: all}
conditions:
  task: {data.scenario: task}
  domain: {data.scenario: domain}
  class: {data.scenario: class}
variants:
  no replay: {model.replay: Finetune}
  rehearsal: {}
  all data at once: {model.replay: Joint}
