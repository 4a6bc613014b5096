"""Concurrent replay on the corrupted 5 x 5 stream, with each epoch cut into batches as a `DataLoader` cuts it."""

from pathlib import Path

import torch
from lightning import Trainer

from cl_replay import Concurrent
from cl_replay.data import TaskStream
from cl_replay.models import Imported
from cl_replay.replay import PerClass, Recipe
from cl_replay.training import Classifier, RunFolder, StreamProgress


class ShortLastBatch(Recipe):
    """Gives the leftover rows their own step, however few they are. `Recipe` would even out two batches."""

    def batches(self, new: int, memory: int, rng: torch.Generator) -> list[torch.Tensor]:
        return list(torch.randperm(new + memory, generator=rng).split(self.batch_size))


def train(seed: int, folder: Path, source: str = "cifar100") -> None:
    backbone = Imported("studies.papers.fast_resnet.backbone")
    model = Classifier(Concurrent(), PerClass(30), backbone=backbone, learning=ShortLastBatch(), seed=seed)
    corruptions = {1: ["color_swap", "gaussian_blur", "rotation"]}
    stream = TaskStream(
        source, num_tasks=5, classes_per_task=5, corruptions=corruptions, standardize="all", seed=seed
    )
    callbacks = [RunFolder(folder), StreamProgress()]
    Trainer(max_epochs=-1, devices=1, precision="bf16-mixed", logger=False, callbacks=callbacks).fit(model, stream)
