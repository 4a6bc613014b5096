"""A run against a loop written by hand, which draws its own batches and has a separate layer for each head."""

import copy
import hashlib

import pytest
import torch
from support import fit, on, tiny_model, tiny_stream
from torch import nn
from torch.nn.functional import cross_entropy

from cl_replay import Concurrent, Hybrid, Sequential
from cl_replay.models import ResNet18
from cl_replay.replay import GivenDissimilar


def generator(purpose, *position):
    """Stored runs resume only while each draw keeps this seed."""
    digest = hashlib.blake2b(repr((0, purpose, position)).encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little") >> 1)


def four_of_each_class(y, task):
    order = torch.randperm(len(y), generator=generator("buffer", task))
    return torch.cat([order[y[order] == label][:4] for label in y.unique()])


def train_by_hand(backbone, heads, tasks, plans):
    memory = []
    for new, stages in enumerate(plans):
        for number, stage in enumerate(stages):
            lr, decay, size = (0.05, 1e-4, 8) if new in stage else (0.01, 1e-3, 4)
            x, y = map(torch.cat, zip(*(tasks[t] if t == new else memory[t] for t in stage), strict=True))
            trained = [*backbone.parameters(), *(p for task in stage for p in heads[task].parameters())]
            optimizer = torch.optim.SGD(trained, lr=lr, momentum=0.9, weight_decay=decay)
            schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1], 0.1)
            backbone.train(new in stage)
            for epoch in range(2):
                for rows in torch.randperm(len(y), generator=generator("shuffle", new, number, epoch)).split(size):
                    features, task, label = backbone(x[rows]), y[rows] // 2, y[rows] % 2
                    losses = [
                        cross_entropy(heads[t](features[task == t]), label[task == t], reduction="sum")
                        for t in stage
                    ]
                    optimizer.zero_grad()
                    (sum(losses) / len(rows)).backward()
                    optimizer.step()
                schedule.step()
        memory.append([part[four_of_each_class(tasks[new][1], new)] for part in tasks[new]])


@pytest.mark.parametrize(
    ("strategy", "plans"),
    [
        (Concurrent(), [[[0]], [[1, 0]], [[2, 0, 1]]]),
        (Sequential(), [[[0]], [[1], [0]], [[2], [0], [1]]]),
        (Hybrid(GivenDissimilar([1])), [[[0]], [[1, 0]], [[2, 0], [1]]]),
    ],
)
def test_a_run_equals_the_hand_written_loop(npz, strategy, plans):
    start = []
    model = fit(
        tiny_model(strategy, {"batch_size": 8}, backbone=ResNet18(width=2), reestimate_batch_norm=False),
        stream := tiny_stream(npz),
        on("on_fit_start", lambda module: start.append(copy.deepcopy(module.network))),
        precision="64-true",
    )
    [network] = start
    heads = [nn.Linear(16, 2).double() for _ in plans]
    for task, head in enumerate(heads):
        head.load_state_dict({name: x[2 * task : 2 * task + 2] for name, x in network.heads.state_dict().items()})

    x, y = (stream.train.x - network.mean) / network.std, stream.train.y
    train_by_hand(network.backbone, heads, [(x[y // 2 == t], y[y // 2 == t]) for t in range(3)], plans)

    exact = {"rtol": 0, "atol": 1e-9}
    torch.testing.assert_close(model.network.backbone.state_dict(), network.backbone.state_dict(), **exact)
    torch.testing.assert_close(model.network.heads.weight, torch.cat([h.weight for h in heads]), **exact)
    torch.testing.assert_close(model.network.heads.bias, torch.cat([h.bias for h in heads]), **exact)
    network.backbone.eval()
    for task, (x, y) in enumerate(stream.test):
        guesses = heads[task](network.backbone((x - network.mean) / network.std)).argmax(1)
        assert model.history.matrix[-1][task] == (guesses == y - 2 * task).double().mean()
