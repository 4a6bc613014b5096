base: demo
seeds: 1
select: {seeds: 1}
grid: {model.learning.momentum: [0.0, 0.8]}
set:
  model.backbone: {class_path: MLP, init_args: {hidden: [4]}}
  model.learning: {epochs: 1, batch_size: 100, lr: 0.1}
  data.num_tasks: 2
  data.classes_per_task: 2
  trainer.precision: 64-true
  trainer.accelerator: cpu
variants:
  concurrent: {model.replay: Concurrent}
  hybrid: {model.objective: Distillation}
