import torch
from digits import TASKS

from cl_replay import Concurrent, ReplayLoop
from cl_replay.replay import OnlineReservoir, Uniform

model = torch.nn.Linear(64, 10)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
replay = ReplayLoop(Concurrent(), OnlineReservoir(200), retrieval=Uniform(samples=10))
for dataset in TASKS:
    for stage in replay.stages(dataset):
        for x, y in stage.batches(5):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
