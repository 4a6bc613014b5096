import torch
from digits import TASKS, TESTS

from cl_replay import Concurrent, ReplayLoop, Scorecard

torch.manual_seed(0)
model, replay = torch.nn.Linear(64, 10), ReplayLoop(Concurrent())
optimizer, card = torch.optim.SGD(model.parameters(), lr=0.2), Scorecard(replay, 5, "runs/mine", {"lr": 0.2})
for dataset in TASKS:
    for stage in replay.stages(dataset):
        for x, y in stage.batches(8):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    print(card.add([(model(x).argmax(1) == y).double().mean() for x, y in (test.tensors for test in TESTS)]))
