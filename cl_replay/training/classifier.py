"""The continual module for classification."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cl_replay.data.layout import Layout
from cl_replay.data.task_stream import TaskStream
from cl_replay.data.tasks import Samples
from cl_replay.errors import require, require_choice, require_tasks
from cl_replay.metric_table import MATRIX, TASK_IL_MATRIX
from cl_replay.models.backbones import Backbone, ResNet18
from cl_replay.models.network import Network
from cl_replay.replay import (
    Batch,
    Buffer,
    Combination,
    CrossEntropy,
    Head,
    Objective,
    PerClass,
    Probe,
    Readout,
    Recipe,
    ReviewRecipe,
    Update,
    View,
)
from cl_replay.replay.columns import Columns
from cl_replay.replay.plan import Strategy
from cl_replay.replay.probe import evaluating
from cl_replay.replay.strategies import Concurrent
from cl_replay.seeding import generator, seeded
from cl_replay.training import checkpoints
from cl_replay.training.classification import evaluation
from cl_replay.training.classification.forward import Forward
from cl_replay.training.classification.idle_heads import IdleHeads
from cl_replay.training.classification.method import Method
from cl_replay.training.classification.pool import Pool
from cl_replay.training.classification.probe import ClassifierProbe
from cl_replay.training.classification.steps import Steps
from cl_replay.training.continual import ContinualModule
from cl_replay.training.run_state import Evaluate

NO_GRADIENT = "a frozen backbone has no gradient: set model.replay.similarity to FeatureDistance"


class Classifier(ContinualModule):
    """A backbone with heads, trained on a `TaskStream`.

    Args:
        replay: Which tasks are trained together, and in what order.
        buffer: What is kept of old tasks.
        backbone: ResNet18, MLP, Imported, or any module that turns samples into features.
        objective: The loss, or a list whose losses add up.
        learning: The recipe for stages that learn the new task.
        review: The recipe for reviews of the memory.
        freeze_backbone: Train the heads alone, with the backbone in evaluation mode.
        reestimate_batch_norm: After each task, replace BatchNorm's statistics by those of the whole memory.
        evaluate: When to measure accuracy.
        seed: For weights, shuffles and the buffer. By default the run's seed.
        update: What happens to the gradient or the weights in each step, or a list that applies in order.
        readout: How features become a prediction, or a list to measure side by side. The first is the run's own.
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
        objective: Objective | list[Objective] = CrossEntropy(),
        learning: Recipe = Recipe(),
        review: Recipe = ReviewRecipe(),
        freeze_backbone: bool = False,
        reestimate_batch_norm: bool = False,
        evaluate: Evaluate = "task",
        seed: int | None = None,
        update: Update | list[Update] | None = None,
        readout: Readout | list[Readout] = Head(),
    ) -> None:
        super().__init__(replay, buffer, learning, review, evaluate, seed)
        self.method = Method(
            objective, update, readout, Combination(replay, freeze_backbone, reestimate_batch_norm)
        )
        if freeze_backbone:
            require(not reestimate_batch_norm, "reestimate_batch_norm would change a frozen backbone")
            require(not any(measure and measure.needs_gradient for measure in replay.similarities()), NO_GRADIENT)
        # A copy, so that one module can start several runs from the same weights.
        self._build_backbone = (
            backbone.build if isinstance(backbone, Backbone) else lambda _: copy.deepcopy(backbone)
        )
        self.objective = objective
        self.freeze_backbone = freeze_backbone
        self.reestimate_batch_norm = reestimate_batch_norm

    # Inference.

    def forward(self, x: Tensor, task: int = 0, readout: str | None = None) -> Tensor:
        """Scores for raw samples: of `task`'s classes, or with a shared head of all classes so far.

        They are by the named readout, or else the first. Those of the head are its logits.
        """
        require_tasks("task", [task], len(self.layout.outputs))
        require_choice("readout", readout or self.readout_names[0], self.readout_names)
        require(
            self.layout.dtype != str(torch.uint8) or not x.is_floating_point(),
            "this model takes uint8 pixels from 0 to 255, not floats, and standardises them itself",
        )
        with evaluation.evaluation_weights(self.network, self.method):
            [scores] = evaluation.scores(self.network, self.method, x, [readout or self.readout_names[0]])
        return scores[:, ~self.network.hidden[task]]

    def predict_step(self, batch: tuple[Tensor, int]) -> Tensor:
        return self(*batch)

    @property
    def readout_names(self) -> list[str]:
        return list(self.method.readouts)

    def measure_tasks(self, count: int) -> list[float]:
        if not self.learner.plans and evaluation.needs_fitting(self.method.readouts[self.readout_names[0]]):
            return []  # Before any training there is nothing to fit it to.
        self._fit_readouts([task for task in self.tasks_at_hand if task < count])
        mine = slice(self.global_rank, None, self.trainer.world_size)
        tests = [Samples(x[mine], y[mine]) for x, y in self.stream.test[:count]]
        with evaluating(self.network), evaluation.evaluation_weights(self.network, self.method):
            right = evaluation.count_right(self.network, self.method, tests, max(64, self._batch_size))
        right = self.trainer.strategy.reduce(right, reduce_op="sum").cpu()
        accuracies = (right.double() / torch.tensor(self.history.test_sizes[:count])).tolist()
        self.other_rows = {}
        for name, (own, task_il) in zip(self.readout_names, accuracies, strict=True):
            self.other_rows[self.prefix_of(name) + MATRIX] = own
            if self.scenario == "class":
                self.other_rows[self.prefix_of(name) + TASK_IL_MATRIX] = task_il
        return self.other_rows.pop(MATRIX)

    def _fit_readouts(self, tasks: list[int]) -> None:
        for name, readout in self.method.readouts.items():
            if evaluation.needs_fitting(readout) and name not in self.method.fitted:
                with (
                    evaluation.evaluation_weights(self.network, self.method),
                    self._view("fit", tasks, name) as view,
                ):
                    self.method.fitted[name] = readout.fit(view)
                require(isinstance(self.method.fitted[name], dict), f"{name}.fit must return a dict of tensors")
        self.method.check_states()

    # Building.

    def setup(self, stage: str) -> None:
        if stage == "predict":
            return
        super().setup(stage)
        self._build(self.stream.layout)
        self.method.check(self.layout.scenario, self.network)
        self.history.test_sizes = [len(test.y) for test in self.stream.test]
        self.stream.to(self.trainer.strategy.root_device)

    def _build(self, layout: Layout) -> None:
        if hasattr(self, "network"):
            return
        self.layout = layout
        self.scenario = layout.scenario
        with seeded(self.seed, "weights"):
            self.network = self.build_network(layout)

    def build_network(self, layout: Layout) -> Network:
        backbone = self._build_backbone(layout.shape)
        network = Network(
            backbone, layout.shape, layout.outputs, layout.scenario != "task", layout.mean, layout.std
        )
        if self.freeze_backbone:
            backbone.requires_grad_(False)
        return network

    # A task, in the order of the calls.

    def on_task_start(self) -> None:
        self.network.reveal(self.cursor.task)
        if self.freeze_backbone and None in self.replay.similarities():
            require(self.probe().has_textures(self.cursor.task), NO_GRADIENT)
        if self.replay.from_scratch:
            self.method.states.clear()
        self.method.appoint_teacher(self.network, self.learned_tasks(self.cursor.task))
        self._record("before_task", self.method.task_columns, self.tasks_at_hand)

    def load_batches(self, batches: list[Tensor]) -> Iterator[Batch]:
        yield from self._pool(self.planned_stage.tasks).batches(batches, self.epoch_generator("augment"))

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        self.train()
        if self.freeze_backbone:
            self.network.backbone.eval()
        if self.recipe.batch_norm == "frozen":
            self.network.batch_norms().eval()
        method = self.method
        method.fitted = {}
        method.appoint_teacher(self.network, self.learned_tasks(self.cursor.task))
        unused = self.network.unused_outputs(self.stage)
        if method.teacher and method.needs_old_heads:
            unused[method.teacher.outputs[method.teacher.outputs >= 0]] = False
        self._idle_heads = IdleHeads(self.network.heads, unused)
        self._steps = Steps(
            method,
            Forward(self.network, self.cursor.task, method.teacher, method.needs_old_heads, self.trainer.strategy),
            self.trained_parameters(),
            self.planned_stage.is_review,
            partial(self._pool, range(len(self.memory.kept))),
            sum(self.memory.sizes),
            self.epoch_generator,
        )

    def may_fuse(self) -> bool:
        # A fused optimizer would leave the gradient that an update sees scaled up.
        return super().may_fuse() and not (self.method.updates and self.trainer.precision == "16-mixed")

    def batch_loss(self, batch: Batch) -> Tensor:
        return self._steps.batch_loss(batch)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._steps.change_gradient()
        self._idle_heads.note_gradient()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.method.updates:
            with self._idle_heads.meanwhile_put_back():
                self._steps.after_step()

    def on_train_epoch_end(self) -> None:
        self._idle_heads.put_back()
        self.extra_samples = self._steps.extra_samples
        self.method.check_states()
        super().on_train_epoch_end()

    def tensors_of_each_process(self) -> Iterator[Tensor]:
        yield from super().tensors_of_each_process()
        for step in self._steps.by_part.values():
            yield from step.state.values()

    def on_task_stored(self) -> None:
        self.method.fitted = {}
        self.method.stored_columns.keep(self.memory.kept)
        if not self.plan.memory_stages:
            self._reestimate_statistics()  # The weights are final, and the records should be of those.
        if self.memory.sizes[-1]:
            self._record("on_store", self.method.stored_columns, [self.cursor.task])

    def on_task_end(self) -> None:
        if self.plan.memory_stages:
            self._reestimate_statistics()
        self.method.end_task()
        self.method.fitted = {}
        if self.plan.trains:
            with self._clock.paused():
                self._fit_readouts(self.tasks_at_hand)

    def on_test_start(self) -> None:
        self.network.reveal(self.cursor.task - 1)  # Not the classes of an unfinished task.

    def _reestimate_statistics(self) -> None:
        count = sum(self.memory.sizes)
        if self.reestimate_batch_norm and count > 1:
            rows = torch.randperm(count, generator=generator(self.seed, "statistics", self.cursor.task))
            # Batches of one size, since each counts the same in the average.
            batches = rows.tensor_split(math.ceil(count / max(4, self._batch_size)))
            pool = self._pool(self.tasks_at_hand, with_columns=False)
            self.network.reestimate_statistics(batch.x for batch in pool.batches(list(batches)))

    # What strategies, buffers and parts are shown.

    @property
    def tasks_at_hand(self) -> list[int]:
        kept = [task for task, size in enumerate(self.memory.sizes) if size]
        is_arriving = len(self.memory.kept) == self.cursor.task and not self.finished
        return [*kept, self.cursor.task] if is_arriving else kept

    def plain_batches(self, task: int, positions: Tensor | None = None) -> Iterator[Batch]:
        """In order and not augmented. By default, all of the task's samples that are at hand."""
        chosen = {task: self.positions(task) if positions is None else positions}
        return Pool(self.stream, chosen, self._new_task, {}, self.device).in_order(self._batch_size)

    def probe(self) -> Probe:
        return ClassifierProbe(self.network, self.plain_batches, self.tasks_at_hand)

    @property
    def _batch_size(self) -> int:
        return self.recipes["learning"].batch_size

    @property
    def _new_task(self) -> int | None:
        """The task whose samples are not from memory."""
        return self.cursor.task if len(self.memory.kept) == self.cursor.task else None

    def _pool(self, tasks: Iterable[int], with_columns: bool = True) -> Pool:
        positions = {task: self.positions(task) for task in tasks}
        columns = self.method.columns_of(positions) if with_columns else {}
        return Pool(self.stream, positions, self._new_task, columns, self.device)

    def _record(self, hook: str, columns: Columns, tasks: list[int]) -> None:
        positions = {task: self.positions(task) for task in tasks}
        self.method.record(hook, columns, positions, partial(self._view, hook, tasks))
        self.method.check_states()

    @contextmanager
    def _view(self, purpose: str, tasks: list[int], key: str) -> Iterator[View]:
        task, method = self.cursor.task, self.method
        forward = Forward(self.network, task, method.teacher, method.needs_old_heads)
        with torch.no_grad(), evaluating(self.network), seeded(self.seed, f"{purpose} {key} globally", task):
            yield View(
                self.network,
                task,
                self.learned_tasks(task if purpose == "before_task" else task + 1),
                method.state_of(key, self.device),
                generator(self.seed, f"{purpose} {key}", task),
                partial(self._pool(tasks).in_order, self._batch_size),
                forward,
            )

    # Results and checkpoints.

    def notes(self) -> list[str]:
        return self.method.notes()

    def memory_bytes(self) -> int:
        return super().memory_bytes() + self.method.stored_columns.nbytes

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.KEY] |= {"layout": asdict(self.layout), "method": self.method.state_dict()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._build(Layout(**checkpoint[checkpoints.KEY]["layout"]))
        self.method.load_state_dict(checkpoint[checkpoints.KEY]["method"])
