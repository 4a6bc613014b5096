# A small network for a table's numbers and categories, which replays a uniform sample of 5,000 of all rows so far.
# Give your table as data.source, and name its column of classes by data.label.
model:
  replay: Concurrent
  backbone:
    class_path: MLP
    init_args: {hidden: [128, 128], dropout: 0.2, frequencies: 8}
  buffer:
    class_path: Reservoir
    init_args: {capacity: 5000}
  learning: {epochs: 15, batch_size: 128, optimizer: AdamW, lr: 0.005, scheduler: CosineAnnealingLR}
  metrics: [macro_f1]
data:
  scenario: class
