# Every ratio against no replay, by the losses on German and on two English sets. Rates are chosen by the first.
# Give the folder of the texts as --texts.
function: study.german
variants:
  no replay: {}
  1% stored: {share: 0.01}
  5% stored: {share: 0.05}
  25% stored: {share: 0.25}
  25% own samples: {share: 0.25, memory: own}
  # Added after the others, since both 25% rows chose a higher rate than the rest.
  25% stored at 0.0003: {share: 0.25, lr: 0.0003}
  25% own samples at 0.0003: {share: 0.25, memory: own, lr: 0.0003}
grid:
  lr: [0.0001, 0.0003, 0.001, 0.003]
select: {seeds: 1}
seeds: 3
