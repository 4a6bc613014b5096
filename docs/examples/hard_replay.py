import torch
from torch.nn.functional import cross_entropy

from cl_replay.replay import Buffer, Objective


class Hardest(Buffer):
    needs_network = True

    def __init__(self, samples: int = 20):
        self.samples = samples

    def choose(self, offer):
        losses = offer.probe.losses(offer.task)
        return [*offer.kept, losses.argsort(descending=True)[: self.samples]]


class WeighByLoss(Objective):
    def on_store(self, view):
        return {"difficulty": view.collect(each_loss)}

    def loss(self, batch):
        difficulty = batch.columns.get("difficulty", 0.0)  # No sample has one during the first task.
        weights = torch.where(batch.replayed, 1 + difficulty, 1.0)
        return (weights * each_loss(batch)).mean()


def each_loss(batch):
    return cross_entropy(batch.logits, batch.y, reduction="none")
