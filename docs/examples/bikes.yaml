function: bikes.train
variants:
  no replay: {kept: 0}
  800 rows: {kept: 800}
  all rows: {kept: 20000}
seeds: 3
