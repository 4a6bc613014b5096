import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import MTSimpleMLP
from avalanche.training import Naive
from digits import TEST, TRAIN

from cl_replay import Hybrid
from cl_replay.integrations import StrategyPlugin

benchmark = nc_benchmark(TRAIN, TEST, 5, task_labels=True, class_ids_from_zero_in_each_exp=True)
model, plugin = MTSimpleMLP(input_size=64), StrategyPlugin(Hybrid())
optimizer = torch.optim.Adam(model.parameters())
learner = Naive(model=model, optimizer=optimizer, train_mb_size=32, train_epochs=4, plugins=[plugin])
learner.train(benchmark.train_stream)
accuracy = learner.eval(benchmark.test_stream)["Top1_Acc_Stream/eval_phase/test_stream/Task004"]
