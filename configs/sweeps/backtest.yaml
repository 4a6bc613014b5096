# Does replay beat no replay, and retraining from scratch, on the next period? Give a dated table by
# --data.source, --data.label, --data.task_by and --data.task_period. No row is held out.
base: table
set: {data.holdout: none, model.metrics: null}
variants:
  no replay: {model.replay: Finetune, model.buffer.capacity: 0}
  replay: {}
  retraining: {model.replay: GDumb, model.buffer: Everything}
seeds: 3
