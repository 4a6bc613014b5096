# The encoder of the preset `text`, fine-tuned for one pass over each task, with 10 stored texts of each class.
model:
  replay: Concurrent
  backbone:
    class_path: TextEncoder
    init_args: {name: sentence-transformers/all-MiniLM-L6-v2}
  freeze_backbone: false
  head: Cosine  # The encoder's features have unit length, which a linear head would be slow to scale up.
  buffer:
    class_path: PerClass
    init_args: {samples: 10}
  readout: Head
  learning: {epochs: 1, batch_size: 32, optimizer: AdamW, lr: 0.003, backbone_lr: 0.0001, weight_decay: 0.01}
data:
  scenario: class
