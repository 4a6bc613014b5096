# Every plan against concurrent replay, by the final mean loss. Give the folder of the texts as --texts.
function: study.domains
variants:
  concurrent: {plan: concurrent}
  no replay: {plan: none}
  sequential: {plan: sequential, grid: {review_rate: [0.03, 0.1, 0.3, 1.0]}}
  hybrid: {plan: hybrid, grid: {review_rate: [0.03, 0.1, 0.3, 1.0]}}
  balanced review: {plan: balanced, grid: {review_rate: [0.03, 0.1, 0.3, 1.0]}}
  joint: {plan: joint}
grid:
  lr: [0.0003, 0.001, 0.003, 0.01]
select: {seeds: 1}
seeds: 5
