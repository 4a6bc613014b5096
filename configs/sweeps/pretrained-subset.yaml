# The preset beside fine-tuning with replay. Give it a --data.source from scripts/cifar_subset.py. Nothing is tuned.
base: pretrained
seeds: 1
set: {data.num_tasks: 5, model.evaluate: end}
variants:
  frozen, 128 pixels: {}
  frozen, 64 pixels: {model.backbone.size: 64}
  fine-tuned, 64 pixels:
    model.backbone.size: 64
    model.freeze_backbone: false
    model.reestimate_batch_norm: false
    model.replay: Concurrent
    model.buffer.samples: 20
    model.readout: [Head, NearestMean]
    model.learning.epochs: 3
    model.learning.batch_size: 32
    model.learning.lr: 0.03
    model.learning.backbone_lr: 0.01
