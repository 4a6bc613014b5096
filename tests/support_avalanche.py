"""Helpers that need Avalanche. They are apart from `support` because Avalanche is slow to import."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from cl_replay.data.benchmarks import import_avalanche

avalanche = import_avalanche()
plugins = avalanche.training.plugins
B = avalanche.benchmarks


def tiny_benchmark(tasks=3):
    """A sample's first feature is its class, and its second is unique."""
    y = torch.arange(2 * tasks).repeat(10)
    data = TensorDataset(torch.stack([y, torch.arange(len(y)) / 100, torch.randn(len(y))], 1), y)
    data.targets = y.tolist()
    return avalanche.benchmarks.nc_benchmark(
        data, data, tasks, True, shuffle=False, class_ids_from_zero_in_each_exp=True
    )


class Net(avalanche.models.MultiTaskModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Tanh())
        self.heads = avalanche.models.MultiHeadClassifier(6, masking=False)

    def forward(self, x, tasks):
        return self.heads(self.body(x), tasks)


def learner(*added, make=lambda optimizer: []):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    evaluator = plugins.EvaluationPlugin(avalanche.evaluation.metrics.accuracy_metrics(epoch=True, stream=True))
    options = {"train_mb_size": 8, "train_epochs": 2, "evaluator": evaluator}
    return avalanche.training.Naive(model=model, optimizer=optimizer, plugins=[*added, *make(optimizer)], **options)


class Steps(avalanche.core.SupervisedPlugin):
    def __init__(self):
        super().__init__()
        self.seen = []

    def before_update(self, host, **kwargs):
        assert torch.equal(host.mb_x[:, 0].long(), 2 * host.mb_task_id + host.mb_y)
        penalty = float((host.loss - host.criterion()).detach())
        step = {"tasks": host.mb_task_id.tolist(), "lr": host.optimizer.param_groups[0]["lr"], "penalty": penalty}
        self.seen.append({**step, "updating": host.model.body[1].training, "ids": host.mb_x[:, 1].tolist()})


def blobs(classes, seed, labels=None):
    """So close together that no accuracy is 0 or 1 by default."""
    centres = torch.randn(10, 8, generator=torch.Generator().manual_seed(99))
    rng = torch.Generator().manual_seed(seed)
    position = torch.randperm(20 * len(classes), generator=rng) % len(classes)
    x, y = centres[torch.tensor(classes)[position]], torch.tensor(labels or classes)[position]
    data = TensorDataset(x + torch.randn(x.shape, generator=rng), y)
    data.targets = y.tolist()
    return data


def nc(task_labels=False, **options):
    return B.nc_benchmark(blobs(range(6), 0), blobs(range(6), 1), 3, task_labels, seed=1, **options)


def host_of(model, added=(), **options):
    evaluator = plugins.EvaluationPlugin(avalanche.evaluation.metrics.accuracy_metrics(stream=True), loggers=[])
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    options = {"train_mb_size": 16, "eval_mb_size": 64, "evaluator": evaluator, **options}
    return options.pop("kind", avalanche.training.Naive)(
        model=model, optimizer=optimizer, plugins=list(added), **options
    )


class Batches(avalanche.core.SupervisedPlugin):
    def __init__(self, stop=False):
        super().__init__()
        self.seen, self.stop = [], stop

    def before_update(self, host, **kwargs):
        self.seen.append(host.mb_x)

    def after_training_epoch(self, host, **kwargs):
        if self.stop:
            host.stop_training()
