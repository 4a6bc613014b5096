# The four strategies on the digits. Needs no download.
base: demo
seeds: 3
baseline: concurrent
variants:
  no replay: {model.replay: Finetune}
  concurrent: {model.replay: Concurrent}
  sequential: {model.replay: Sequential}
  hybrid: {}
