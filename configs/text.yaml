# Classes of texts, learned with no stored text: ridge regression on random features of a frozen sentence encoder.
# Give your table as data.source, and name its columns by data.label and data.text.
model:
  replay: Finetune
  backbone:
    class_path: TextEncoder
    init_args: {name: sentence-transformers/all-MiniLM-L6-v2}
  freeze_backbone: true
  buffer:
    class_path: PerClass
    init_args: {samples: 0}
  readout:
    class_path: Ridge
    init_args: {random_features: 2000}
  learning: {epochs: 1}  # It trains the head, which the readout does not use.
data:
  scenario: class
