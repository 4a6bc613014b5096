"""Online buffers and retrieval."""

import copy

import pytest
import torch
from support import TinyNet, fit, on, tiny_model, tiny_stream
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from cl_replay import Concurrent
from cl_replay.models import MLP
from cl_replay.replay import MIR, CrossEntropy, DERPlusPlus, OnlineReservoir, Uniform
from cl_replay.seeding import generator

ONE_PASS = {"epochs": 1, "batch_size": 5, "lr": 0.1, "momentum": 0, "weight_decay": 0, "decay_at": ()}


def online_model(replay=Concurrent(), capacity=12, **settings):
    settings = {"buffer": OnlineReservoir(capacity), "outputs": "all", "backbone": MLP([9]), **settings}
    return tiny_model(replay, {**ONE_PASS, **settings.pop("learning", {})}, **settings)


def plain_loop(net, stream, method):
    """Shares only the seeds of its draws with the engine."""
    optimizer, memory, seen = torch.optim.SGD(net.parameters(), lr=0.1), [], 0

    def draw(count, rng):
        rows = torch.randperm(len(memory), generator=rng)[:count]
        return [torch.stack(part) for part in zip(*(memory[row] for row in rows), strict=True)]

    for task in range(3):
        shuffle, first, second = (
            generator(0, name, task, 0, 0) for name in ("shuffle", "retrieval", "objective 0")
        )
        for rows in (40 * task + torch.randperm(40, generator=shuffle)).split(5):
            x, y = stream.train.x[rows] / 255, stream.train.y[rows]
            if method == "er" and memory:
                old_x, old_y, _ = draw(3, first)
                logits = net(torch.cat([x, old_x]))
                loss = cross_entropy(logits, torch.cat([y, old_y]))
            else:
                loss = cross_entropy(logits := net(x), y)
            if method == "der++" and memory:
                (old_x, _, stored), (other_x, other_y, _) = draw(3, first), draw(3, second)
                loss = loss + 0.7 * mse_loss(net(old_x), stored) + 0.4 * cross_entropy(net(other_x), other_y)
            if method in ("summed", "mir") and memory:
                old_x, old_y, _ = draw(8 if method == "mir" else 3, first)
                if method == "mir":
                    now, ahead = copy.deepcopy(net), copy.deepcopy(net)
                    cross_entropy(ahead(x), y).backward()
                    torch.optim.SGD(ahead.parameters(), lr=0.1).step()
                    after, before = (cross_entropy(each(old_x), old_y, reduction="none") for each in (ahead, now))
                    worst = (after - before).argsort(descending=True)[:3]
                    old_x, old_y = old_x[worst], old_y[worst]
                loss = loss + cross_entropy(net(old_x), old_y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            chances = torch.rand(5, generator=generator(0, "observe", seen), dtype=torch.float64)
            for *sample, chance in zip(x, y, logits.detach(), chances, strict=False):
                seen += 1
                if len(memory) < 12:
                    memory.append(sample)
                elif int(chance * seen) < 12:
                    memory[int(chance * seen)] = sample


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("er", {"retrieval": Uniform(3), "objective": CrossEntropy()}),
        ("der++", {"retrieval": Uniform(3), "objective": DERPlusPlus(0.7, 0.4, label_samples=3)}),
        ("summed", {"retrieval": Uniform(3, loss="sum"), "backbone": TinyNet()}),
        ("mir", {"retrieval": MIR(3, loss="sum", candidates=8), "backbone": TinyNet()}),
    ],
)
def test_online_methods_equal_a_hand_written_loop(npz, method, settings):
    stream, start = tiny_stream(npz, scenario="class", standardize="none"), []
    note = on(
        "on_fit_start", lambda m: start.append(copy.deepcopy(nn.Sequential(m.network.backbone, m.network.heads)))
    )
    model = fit(online_model(**settings), stream, note)
    plain_loop(start[0], stream, method)
    ours = nn.Sequential(model.network.backbone, model.network.heads)
    torch.testing.assert_close(ours.state_dict(), start[0].state_dict(), atol=1e-5, rtol=0)
    assert model.history.samples_trained == 120 + 23 * (6 if method == "der++" else 3)
