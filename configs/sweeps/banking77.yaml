# Banking77 in 7 tasks of 11. Give the folder of its train.csv and test.csv as --data.source.
base: text
set: {data.label: category, data.text: text, data.num_tasks: 7, model.metrics: [macro_f1, MulticlassCalibrationError]}
variants:
  frozen: {}
seeds: 3
