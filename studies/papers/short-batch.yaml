# The papers do not say what becomes of an epoch's leftover rows. Does a short last batch explain their forgetting?
function: short_batch.train
seeds: 5
variants:
  short last batch: {}
