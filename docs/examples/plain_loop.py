import torch
from digits import TASKS
from torch.utils.data import DataLoader

from cl_replay import Concurrent, ReplayLoop

model = torch.nn.Linear(64, 10)
replay = ReplayLoop(Concurrent())
for dataset in TASKS:
    for stage in replay.stages(dataset):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02 if stage.is_review else 0.2)
        for x, y in DataLoader(stage, batch_size=8, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
