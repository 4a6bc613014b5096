"""The Lightning module that trains a linear regression on a stream of tasks."""

import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from cl_replay.checkpoints.run_state import RunState
from cl_replay.data.regression_stream import RegressionTasks
from cl_replay.errors import require
from cl_replay.linear import solver as linear
from cl_replay.linear.planning import NO_NETWORK
from cl_replay.replay.buffers import Buffer, TaskBalanced
from cl_replay.replay.plan import Strategy
from cl_replay.replay.recipe import Recipe
from cl_replay.replay.similarity import Probe
from cl_replay.replay.strategies import Concurrent
from cl_replay.results.metric_table import MATRIX
from cl_replay.settings.type_checks import Range
from cl_replay.training.continual import ContinualModule, Evaluate
from cl_replay.training.run_metrics import Rows

# Weight decay would pull the weights away from the closest interpolant.
PLAIN_SGD = Recipe(epochs=50, batch_size=16, lr=0.5, momentum=0.0, weight_decay=0.0, decay_at=())
ONE_WHOLE_STEP = Recipe(epochs=1, batch_size=sys.maxsize, lr=1.0, momentum=0.0, weight_decay=0.0, decay_at=())


class Regressor(ContinualModule):
    """Trains a linear model on regression tasks, one after another, with replay.

    Its data is a `RegressionStream`, a `RegressionFile` or an `ImageRegression`. The model has no intercept, starts
    with zero weights, and computes in float64.

    Args:
        replay: The strategy, which decides which tasks are trained together and in what order.
        buffer: Decides which samples of old tasks are kept: TaskBalanced, Reservoir, PerClass or Everything. For
            PerClass, each task counts as one class.
        solver: `closed_form` jumps to the weights at which gradient descent would converge. `sgd` trains by the
            recipes.
        learning: With `sgd`, the recipe for stages that include new data.
        review: With `sgd`, the recipe for stages that train only on the buffer.
        evaluate: When to measure the errors: after each `task`, `stage` or `epoch`, only at the `end`, or `never`.
        seed: The seed for the shuffling and the buffer. By default it is the seed that was last given to
            `seed_everything`.
        ridge: The weight of a penalty on the squared distance from the weights with which a stage began. It needs
            the solver `closed_form`.

    Example:
        ```python
        from lightning import Trainer

        from cl_replay import Sequential
        from cl_replay.data import RegressionStream
        from cl_replay.training import Regressor

        model = Regressor(Sequential(), seed=0)
        Trainer(max_epochs=-1, accelerator="cpu").fit(model, datamodule=RegressionStream(seed=0))
        print(model.metrics()["generalization"])
        ```
    """

    stream_class = RegressionTasks
    measure = "error"
    needs_float64 = True
    stream: RegressionTasks

    def __init__(
        self,
        replay: Strategy = Concurrent(),
        buffer: Buffer = TaskBalanced(capacity=24),
        solver: Literal["closed_form", "sgd"] = "closed_form",
        learning: Recipe = PLAIN_SGD,
        review: Recipe = PLAIN_SGD,
        evaluate: Evaluate = "task",
        seed: int | None = None,
        ridge: Annotated[float | None, Range(at_least=0)] = None,
    ) -> None:
        require(not ridge or solver == "closed_form", "model.ridge needs the solver closed_form")
        if solver == "closed_form":
            require(learning == review == PLAIN_SGD, "the closed form uses no recipe: set model.solver to sgd")
            learning = review = ONE_WHOLE_STEP
        super().__init__(replay, buffer, {"learning": learning, "review": review}, evaluate, seed)
        self.learner.require_no_network(NO_NETWORK)
        require(not replay.objectives(), "a stage's objective needs a Classifier")
        self.solver, self.ridge = solver, ridge

    def forward(self, x: Tensor) -> Tensor:
        """Returns a prediction for each sample.

        Args:
            x: The samples' features in float64, with one row for each sample.
        """
        return x @ self.weights

    def setup(self, stage: str) -> None:
        super().setup(stage)
        trainer = self.trainer
        require(trainer.world_size == 1, "the regressor runs on one device; for many trials use cl-replay theory")
        require(trainer.strategy.root_device.type != "mps", "mps has no float64: set trainer.accelerator to cpu")
        require(trainer.precision in ("32-true", "64-true"), "the regressor is float64: unset trainer.precision")
        require(
            self.solver == "sgd" or (not trainer.gradient_clip_val and trainer.accumulate_grad_batches == 1),
            "the closed form has no gradients to clip or accumulate: set model.solver to sgd",
        )
        self._build(self.stream.dim)

    def _build(self, dim: int) -> None:
        if not hasattr(self, "weights"):
            self.weights = nn.Parameter(torch.zeros(dim, dtype=torch.float64))

    def epoch_batches(self) -> list[Tensor]:
        return self.recipe.batches(*self.learner.count_rows(self.stage), self.epoch_generator("shuffle"))

    def load_batches(self, batches: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        earlier = self.plan.all_stages[: self.cursor.stage]
        parts = [self._draw(task, sum(task in stage.tasks for stage in earlier)) for task in self.stage.tasks]
        x, y = map(torch.cat, zip(*parts, strict=True))
        for rows in batches:
            yield x[rows], y[rows]

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        residuals = y - self(x)
        # Dividing by the dimension, not the batch size, keeps the curvature near 1, so one rate suits all sizes.
        loss = residuals.square().sum() / (2 * len(self.weights))
        if self.solver == "sgd":
            return loss
        # Return the same loss, but with a gradient such that one step at the rate 1 lands on the solution.
        left = residuals.detach()[:, None]
        is_gaussian = self.stream.ground_truth is not None and not self.ridge
        way = linear.closest_fit(x, left) if is_gaussian else linear.ridge_fit(x, left, self.ridge or 0)
        return loss.detach() - way[:, 0] @ (self.weights - self.weights.detach())

    def probe(self) -> Probe:
        return linear.LinearProbe(self.stream.ground_truth, self.weights.detach(), self._draw)

    def val_dataloader(self) -> range:
        return range(1)  # The stream gives all errors at once, from the true weights or from its test sets.

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._errors = self.stream.errors(self.weights.detach().cpu(), self.tasks_learned)

    def measured_rows(self) -> Rows:
        return {MATRIX: self._errors}

    def notes(self) -> list[str]:
        notes, dim = super().notes(), len(self.weights)
        sizes = [
            [sum(plan.sizes_in(stage)[task] for task in stage.tasks) for stage in plan.all_stages]
            for plan in self.learner.plans[: self.cursor.task]
            if not self.ridge
        ]
        if self.stream.ground_truth and (most := max(chain(*sizes), default=-1)) >= dim - 1:
            notes.append(
                f"A stage had N = {most} samples, fitted by least squares; theory needs N < dim - 1 = {dim - 1}."
            )
        if self.solver == "closed_form" and any(size >= dim for of_task in sizes for size in of_task[1:]):
            notes.append(
                "A stage with at least as many samples as features can erase the stages before it: set model.ridge."
            )
        if self.finished and (self.metrics().get("generalization") or 0) > self.stream.constant_error():
            notes.append("Always predicting the mean training target would have a lower error than this model.")
        return notes

    def load_run_state(self, saved: RunState) -> None:
        super().load_run_state(saved)
        self._build(len(saved.weights["weights"]))

    def _draw(self, task: int, earlier_uses: int = 0) -> tuple[Tensor, Tensor]:
        positions = self.learner.positions(task, self.stream.sizes[task])
        x, y = self.stream.draw(task, positions, self.cursor.task, earlier_uses)
        return x.to(self.device), y.to(self.device)
