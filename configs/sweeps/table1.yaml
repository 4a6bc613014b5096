# Table 1 of "Replay Concurrently or Sequentially?" at full size: 80 runs, which need GPUs.
seeds: 10
conditions:
  no corruption: {config: table1-clean}
  1 corruption: {config: table1-corrupt1}
  2 corruptions: {config: table1-corrupt2}
  3 corruptions: {config: table1-corrupt3}
variants:
  concurrent: {model.replay: Concurrent}
  hybrid: {}
slurm: {gpus_per_node: 1, cpus_per_task: 4, mem: 16G, time: 240}
