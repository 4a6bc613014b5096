"""Recomputes BatchNorm's running statistics for the current weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cl_replay.common.seeding import generator
from cl_replay.models.network import Network
from cl_replay.replay.plan import PlannedStage
from cl_replay.replay.recipe import Recipe
from cl_replay.training.classification.samples import NO_TASK, SampleStore

STEPS_TO_SETTLE = 100
"""In a shorter stage, the running statistics lag so far behind the weights that accuracy can be at chance."""


def updating_layers(network: Network) -> list[Any]:
    return [layer for layer in network.batch_norms() if layer.training and layer.track_running_stats]


@torch.no_grad()
def reestimate(samples: SampleStore, batches: Sequence[Tensor], rng: torch.Generator | None = None) -> None:
    """Sets the statistics of each BatchNorm layer in training mode to their average over these batches."""
    network = samples.method.network
    batches = [rows for rows in batches if len(rows) > 1]  # One sample has no batch statistics.
    momenta = {layer: layer.momentum for layer in updating_layers(network) if batches}
    for layer in momenta:
        layer.reset_running_stats()
        layer.momentum = None
    for batch in samples.batches(batches, NO_TASK, rng):
        network.run_backbone(batch.x, batch.task)
    for layer, momentum in momenta.items():
        layer.momentum = momentum


def settle(samples: SampleStore, stage: PlannedStage, recipe: Recipe, steps: int) -> None:
    """After too short a stage, recomputes the statistics on its samples, mixed and augmented as in training."""
    positions, rng = samples.in_reach(stage.tasks), torch.default_generator
    if steps < STEPS_TO_SETTLE and any(map(len, positions.values())):
        reestimate(samples, samples.mixed(positions, stage, recipe, rng)[:STEPS_TO_SETTLE], rng)


def reestimate_from_memory(samples: SampleStore, seed: int) -> None:
    rows = samples.rows(samples.at_hand)
    rows = rows[torch.randperm(len(rows), generator=generator(seed, "statistics", samples.task))]
    samples.method.network.train()
    # Batches of one size, since each counts the same in the average.
    reestimate(samples, rows.tensor_split(math.ceil(len(rows) / max(4, samples.batch_size)) or 1))
