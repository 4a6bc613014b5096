# PyCIL's B50 Inc10, to put after one of the pycil presets: --config pycil-wa --config pycil-b50
model:
  buffer:
    class_path: Herding
    init_args: {capacity: 2000, per_class: 20}
data:
  classes_per_task: [50, 10, 10, 10, 10, 10]
