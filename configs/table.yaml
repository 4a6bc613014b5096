# A small network for a table's numbers and categories, which replays a uniform sample of 5,000 of all rows so far.
# Give your table as data.source, and name its column of classes by data.label.
model:
  replay: Concurrent
  backbone:
    class_path: MLP
    init_args: {hidden: [128, 128]}
  buffer:
    class_path: Reservoir
    init_args: {capacity: 5000}
  learning: {epochs: 20, batch_size: 64, optimizer: AdamW, lr: 0.001}
  metrics: [macro_f1]
data:
  scenario: class
