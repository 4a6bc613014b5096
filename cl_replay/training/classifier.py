"""The continual module for classification."""

import copy
import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cl_replay import metrics
from cl_replay.data.augment import crop_and_flip
from cl_replay.data.layout import Layout
from cl_replay.data.task_stream import TaskStream
from cl_replay.errors import require, require_tasks
from cl_replay.models.backbones import Backbone, ResNet18
from cl_replay.models.network import Network
from cl_replay.replay.buffers import Buffer, PerClass
from cl_replay.replay.plan import Strategy
from cl_replay.replay.probe import NetworkProbe, evaluating
from cl_replay.replay.recipe import Recipe, ReviewRecipe
from cl_replay.replay.similarity import GradientCosine, Probe
from cl_replay.replay.strategies import Concurrent
from cl_replay.seeding import generator, seeded
from cl_replay.training import checkpoints
from cl_replay.training.continual import ContinualModule, Evaluate


class Batch(NamedTuple):
    """Raw samples, the output that is right for each, and each one's task."""

    x: Tensor
    y: Tensor
    task: Tensor


class Classifier(ContinualModule):
    """A backbone with heads, trained on a `TaskStream`.

    Args:
        replay: The strategy: Finetune, Concurrent, Sequential, Hybrid, or the class path of your own.
        buffer: What is kept of old tasks: PerClass, Reservoir, TaskBalanced or Everything.
        backbone: ResNet18, MLP, Imported, or any module that turns samples into features.
        learning: The recipe for stages with new data.
        review: The recipe for stages with memory alone.
        freeze_backbone: Train the heads alone, with the backbone in evaluation mode.
        reestimate_batch_norm: After each task, replace BatchNorm's statistics by those of the whole memory.
        evaluate: When to measure accuracy.
        seed: For weights, shuffles and the buffer. By default the run's seed.
    """

    stream_class = TaskStream
    measure = "accuracy"
    stream: TaskStream
    layout: Layout
    network: Network

    def __init__(
        self,
        replay: Strategy = Concurrent(),
        buffer: Buffer = PerClass(),
        backbone: Backbone | nn.Module = ResNet18(),
        learning: Recipe = Recipe(),
        review: Recipe = ReviewRecipe(),
        freeze_backbone: bool = False,
        reestimate_batch_norm: bool = False,
        evaluate: Evaluate = "task",
        seed: int | None = None,
    ) -> None:
        super().__init__(replay, buffer, learning, review, evaluate, seed)
        if freeze_backbone:
            require(not reestimate_batch_norm, "reestimate_batch_norm would change a frozen backbone")
            require(
                not isinstance(getattr(replay, "similarity", None), GradientCosine),
                "a frozen backbone has no gradient: set model.replay.similarity to FeatureDistance",
            )
        # A copy, so that one module can start several runs from the same weights.
        self._build_backbone = (
            backbone.build if isinstance(backbone, Backbone) else lambda _: copy.deepcopy(backbone)
        )
        self.freeze_backbone = freeze_backbone
        self.reestimate_batch_norm = reestimate_batch_norm

    def forward(self, x: Tensor, task: int = 0) -> Tensor:
        """Logits for raw samples: of `task`'s classes, or with a shared head of all classes so far."""
        require_tasks("task", [task], len(self.layout.outputs))
        return self.network(x, task)[:, ~self.network.hidden[task]]

    def predict_step(self, batch: tuple[Tensor, int]) -> Tensor:
        return self(*batch)

    def setup(self, stage: str) -> None:
        if stage == "predict":
            return
        super().setup(stage)
        self._build(self.stream.layout)
        if stage == "fit":
            self.stream.to(self.trainer.strategy.root_device)

    def _build(self, layout: Layout) -> None:
        if hasattr(self, "network"):
            return
        self.layout = layout
        with seeded(self.seed, "weights"):
            backbone = self._build_backbone(layout.shape)
            shared_head = layout.scenario != "task"
            self.network = Network(backbone, layout.shape, layout.outputs, shared_head, layout.mean, layout.std)
        if self.freeze_backbone:
            backbone.requires_grad_(False)

    def on_task_start(self) -> None:
        self.network.reveal(self.cursor.task)

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        self.train()
        if self.freeze_backbone:
            self.network.backbone.eval()
        if self.recipe.batch_norm == "frozen":
            self.network.batch_norms().eval()
        idle = self.network.unused_outputs(self.stage).nonzero().flatten()
        self._idle_heads = [(weight, idle, weight.detach()[idle]) for weight in self.network.heads.parameters()]

    def load_batches(self, batches: list[Tensor]) -> Iterator[Batch]:
        rows = torch.cat([self.stream.starts[task] + kept for task, kept in self.stage_positions().items()])
        rng = self.epoch_generator("augment")
        for chosen in rows[torch.cat(batches)].to(self.device).split([len(batch) for batch in batches]):
            batch = self._fetch(chosen)
            yield batch._replace(x=crop_and_flip(batch.x, rng)) if self.stream.augment else batch

    def batch_loss(self, batch: Batch) -> Tensor:
        size, rank, processes = len(batch.y), self.global_rank, self.trainer.world_size
        if processes > 1:
            # A process with no share of a short batch still has to join the backward pass.
            batch = Batch(*(part[min(rank, size - 1) :: processes] for part in batch))
        if size < 2 * processes:
            with evaluating(self.network.batch_norms()):  # One sample has no batch statistics.
                logits = self.network(batch.x, batch.task)
        else:
            logits = self.network(batch.x, batch.task)
        loss = functional.cross_entropy(logits, batch.y)
        # DDP averages over processes, whose shares may be uneven.
        return loss if processes == 1 else loss * ((rank < size) * len(batch.y) * processes / size)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        # Heads outside the stage have no gradient, but weight decay and momentum would still move them.
        for weight, idle, values in self._idle_heads:
            weight.data.index_copy_(0, idle, values)

    def on_task_end(self) -> None:
        rows = torch.cat([start + kept for start, kept in zip(self.stream.starts, self.memory.kept, strict=False)])
        if self.reestimate_batch_norm and len(rows) > 1:
            rows = rows[torch.randperm(len(rows), generator=generator(self.seed, "statistics", self.cursor.task))]
            # Batches of one size, since each counts the same in the average.
            batches = rows.tensor_split(math.ceil(len(rows) / max(4, self.recipes["learning"].batch_size)))
            self.network.reestimate_statistics(self._fetch(batch).x for batch in batches)

    def probe(self) -> Probe:
        def batches(task: int) -> Iterator[Batch]:
            rows = self.stream.starts[task] + self.positions(task)
            return map(self._fetch, rows.split(self.recipes["learning"].batch_size))

        return NetworkProbe(
            self.network,
            list(self.network.backbone.parameters()),
            batches,
            lambda batch: functional.cross_entropy(self.network(batch.x, batch.task), batch.y, reduction="sum"),
            lambda batch: self.network.features(batch.x),
        )

    @torch.no_grad()
    def measure_tasks(self, count: int) -> list[float]:
        accuracy = metrics.AccuracyMatrix(count).to(self.device)
        mine = slice(self.global_rank, None, self.trainer.world_size)
        size = max(64, self.recipes["learning"].batch_size)
        with evaluating(self.network):
            for task in range(count):
                x, y = self.stream.test[task].take(mine)
                for start in range(0, max(1, len(y)), size):
                    inputs, labels = (part[start : start + size].to(self.device) for part in (x, y))
                    guesses = self.network(inputs, task).argmax(1) if len(labels) else labels
                    accuracy.update(guesses, labels, task, after=count - 1)
        return accuracy.compute().view(-1, count)[-1].tolist()

    def summarize(self, matrix: Tensor) -> dict[str, Tensor]:
        return {
            "acc": metrics.average_accuracy(matrix),
            "bwt": metrics.backward_transfer(matrix),
            "bwt_final": metrics.final_backward_transfer(matrix),
            "forgetting": metrics.forgetting(matrix),
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.KEY]["layout"] = asdict(self.layout)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._build(Layout(**checkpoint[checkpoints.KEY]["layout"]))

    def _fetch(self, rows: Tensor) -> Batch:
        rows = rows.to(self.device)
        return Batch(*(part.index_select(0, rows) for part in (*self.stream.train, self.stream.task_ids)))
