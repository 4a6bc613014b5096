# The papers do not name their stem. How well does a finer one learn the first task of Table 1?
base: table1-clean
set:
  trainer.precision: bf16-mixed
  data.num_tasks: 1
  data.classes_per_task: 10
seeds: 1
variants:
  3x3-stride2: {model.replay: Concurrent, model.backbone.stem: 3x3-stride2}
