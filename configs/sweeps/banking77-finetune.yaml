# The same stream as banking77, with the encoder fine-tuned.
base: text
set: {data.label: category, data.text: text, data.num_tasks: 7, model.metrics: [macro_f1], trainer.precision: bf16-mixed}
variants:
  frozen: {model.readout.class_weight: null}
  fine-tuned with replay:
    config: text-finetune
  fine-tuned with no replay:
    config: text-finetune
    model.replay: Finetune
    model.buffer.samples: 0
seeds: 1
