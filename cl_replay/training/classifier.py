"""The Lightning module that trains a classifier on a stream of tasks."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Annotated, Any, Literal

import torch
from more_itertools import always_iterable
from torch import Tensor, nn

from cl_replay.checkpoints import comparison
from cl_replay.checkpoints.history import History
from cl_replay.checkpoints.run_state import RunState
from cl_replay.common.devices import avoid_channels_last
from cl_replay.common.seeding import seeded
from cl_replay.data.layout import Layout
from cl_replay.data.scales import Standardization
from cl_replay.data.task_stream import TaskStream
from cl_replay.data.tasks import Samples
from cl_replay.errors import UsageError, listed, require, require_choice, require_tasks
from cl_replay.models.backbones import Backbone, MissingWeights, ResNet18
from cl_replay.models.heads import Linear, OutputLayer
from cl_replay.models.initialization import initialize
from cl_replay.models.network import Network
from cl_replay.models.text import TextEncoder
from cl_replay.replay.buffers import Buffer, PerClass
from cl_replay.replay.initial_weights import inherit
from cl_replay.replay.objectives import CrossEntropy, Objective
from cl_replay.replay.part import Combination, Part, defines
from cl_replay.replay.parts.access import Batch, Outputs
from cl_replay.replay.parts.columns import completed
from cl_replay.replay.plan import Strategy
from cl_replay.replay.readouts import Head, Readout
from cl_replay.replay.readouts.sums import FromSums
from cl_replay.replay.recipe import Recipe, ReviewRecipe
from cl_replay.replay.recipe.stage_optimizer import IdleHeads
from cl_replay.replay.retrieval import Retrieval, Uniform
from cl_replay.replay.similarity import Probe
from cl_replay.replay.similarity.probe import evaluating
from cl_replay.replay.strategies import Concurrent
from cl_replay.replay.updates import Update
from cl_replay.results.metric_table import MATRIX
from cl_replay.settings.description import describe
from cl_replay.settings.type_checks import UNCHECKED, Range
from cl_replay.training.classification import batch_norm, features, per_class
from cl_replay.training.classification.dropped_writes import StrayWeights
from cl_replay.training.classification.evaluation import Evaluation, EvaluationBatch, evaluation_batches, means
from cl_replay.training.classification.expansion import repeat_expansions
from cl_replay.training.classification.forward import Forward
from cl_replay.training.classification.further_metrics import further_metrics
from cl_replay.training.classification.method import Method
from cl_replay.training.classification.precision import check_bfloat16
from cl_replay.training.classification.probe import ClassifierProbe
from cl_replay.training.classification.samples import SampleStore
from cl_replay.training.classification.steps import Steps
from cl_replay.training.classification.views import Views
from cl_replay.training.continual import ContinualModule, Evaluate
from cl_replay.training.run_metrics import Rows
from cl_replay.training.trainer import lightning_internals, processes

NO_GRADIENT = "a frozen backbone has no gradient: set model.replay.similarity to FeatureDistance"


class Classifier(ContinualModule):
    """Trains a classifier on the tasks of a `TaskStream`, one after another, with replay.

    The network is a backbone with an output layer, which is sized to fit the stream. A single call of `Trainer.fit`
    trains on the whole stream. Before each task, the strategy makes a plan of one or more stages, and each stage is
    trained with a new optimizer.

    Args:
        replay: The strategy, which decides which tasks are trained together and in what order.
        buffer: Decides which samples of old tasks are kept for replay.
        backbone: The network that turns samples into features: ResNet18, ResNet7, ResNet32, MLP, Pretrained,
            TextEncoder, Imported, or your own `nn.Module`. A module is copied, so yours stays untrained.
        objective: The loss, or a list of losses that are added up.
        learning: The recipe (epochs, batch size, optimizer and schedule) for stages that learn the new task.
        review: The recipe for reviews, which are stages that train only on the buffer.
        freeze_backbone: Train only the output layer, and keep the backbone in evaluation mode.
        reestimate_batch_norm: When to recompute BatchNorm's running statistics. By default, they are recomputed
            after any stage that was too short for them to settle. True recomputes them from the buffer after each
            task, and false never does.
        evaluate: When to measure accuracy: after each `task`, `stage` or `epoch`, only at the `end`, or `never`.
        seed: The seed for the initial weights, the shuffling and the buffer. By default it is the seed that was
            last given to `seed_everything`.
        update: Changes the gradient or the weights in each step, as AGEM and WeightAverage do. The updates in a
            list are applied in order.
        readout: How features become a prediction. If you give a list, all are measured, and the first gives the
            run's main results.
        retrieval: Chooses the buffered samples that join each step. With an online buffer, the default draws one
            batch uniformly at random.
        outputs: Which classes compete when all tasks share one head: those `seen` so far, or `all` from the start.
        init: How to initialise linear and convolutional layers, whose biases are then 0. By default each layer
            keeps its own initialisation.
        evaluate_every: Also measure accuracy inside tasks, each time that this many optimizer steps have passed.
        head: The type of the output layer: Linear or Cosine.
        first_task: A separate recipe for learning task 0. It inherits no settings from `learning`.
        metrics: A list of further metrics to measure: top5, macro_f1, balanced_accuracy, auroc, or torchmetrics
            classes.

    Example:
        ```python
        from lightning import Trainer

        from cl_replay import Concurrent
        from cl_replay.data import TaskStream
        from cl_replay.models import MLP
        from cl_replay.replay import Recipe
        from cl_replay.training import Classifier

        model = Classifier(Concurrent(), backbone=MLP(), learning=Recipe(epochs=2), seed=0)
        Trainer(max_epochs=-1, devices=1).fit(model, datamodule=TaskStream("digits"))
        print(model.metrics()["acc"])
        ```
    """

    stream_class = TaskStream
    measure = "accuracy"
    compiles = False
    """Whether training steps run the network through `torch.compile`. Evaluation and probes never do."""
    stream: TaskStream
    backbone: Backbone | nn.Module
    layout: Layout
    network: Network
    _missing_weights: MissingWeights | None = None

    def __init__(
        self,
        replay: Strategy = Concurrent(),
        buffer: Buffer = PerClass(),
        backbone: Backbone | nn.Module = ResNet18(),
        objective: Objective | list[Objective] = CrossEntropy(),
        learning: Recipe = Recipe(),
        review: Recipe = ReviewRecipe(),
        freeze_backbone: bool = False,
        reestimate_batch_norm: bool | None = None,
        evaluate: Evaluate = "task",
        seed: int | None = None,
        update: Update | list[Update] | None = None,
        readout: Readout | list[Readout] = Head(),
        retrieval: Retrieval | None = None,
        outputs: Literal["seen", "all"] = "seen",
        init: Literal["xavier", "kaiming"] | None = None,
        evaluate_every: Annotated[int | None, Range(above=0)] = None,
        head: OutputLayer = Linear(),
        first_task: Recipe | None = None,
        metrics: Annotated[list, UNCHECKED] | None = None,
    ) -> None:
        recipes = {"learning": learning, "review": review}
        if first_task:
            recipes["first_task"] = first_task
        super().__init__(replay, buffer, recipes, evaluate, seed)
        vars(self)["backbone"] = backbone  # An assignment would register a module's weights a second time.
        self.objective, self.update, self.readout, self.retrieval = objective, update, readout, retrieval
        self.head, self.outputs, self.init, self.first_task = head, outputs, init, first_task
        self.freeze_backbone, self.reestimate_batch_norm = freeze_backbone, reestimate_batch_norm
        self.evaluate_every, self.further_metrics = evaluate_every, further_metrics(metrics)
        self.asked_metrics = {metric.name: metric.higher_is_better for metric in self.further_metrics}
        buffer = self.memory.buffer  # The strategy may have chosen another.
        if retrieval is None and buffer.is_online:
            retrieval = Uniform(learning.batch_size)
        others = Combination(
            strategy=replay,
            freeze_backbone=freeze_backbone,
            reestimate_batch_norm=bool(reestimate_batch_norm),
            learning=learning,
            retrieval=retrieval,
            is_online=buffer.is_online,
            head=type(head).__name__,
        )
        self.method = Method(
            self.objectives(), list(always_iterable(update)), list(always_iterable(readout)), others, buffer
        )
        self.history.train_flops = 0
        self._check_settings()

    def objectives(self) -> list[Objective]:
        """The objectives whose losses are added up in each step."""
        return list(always_iterable(self.objective))

    def _check_settings(self) -> None:
        require(
            self.init is None or not (self.freeze_backbone or self._is_pretrained),
            "model.init would replace the backbone's pretrained or frozen weights",
        )
        require(
            self.first_task is None or self.replay.learns_in_turn,
            f"{type(self.replay).__name__} has no first task: unset model.first_task",
        )
        if self.evaluate_every:
            require(self.evaluate in ("task", "stage"), "model.evaluate_every needs model.evaluate task or stage")
        if self.freeze_backbone:
            require(not self.reestimate_batch_norm, "reestimate_batch_norm would change a frozen backbone")
            require(
                not self.method.defining("expand"),
                "a part expands the network: turn model.freeze_backbone off, and call network.freeze in expand",
            )
            require(not any(each and each.needs_gradient for each in self.replay.similarities()), NO_GRADIENT)
        for name, given in (("replay", self.replay), ("buffer", self.buffer)):
            require(
                not isinstance(given, Part) or type(given) in map(type, self.method.parts.values()),
                f"as model.{name}, {type(given).__name__} is not called as a part: give it as model.update too",
            )

    def forward(self, x: Tensor, task: int = 0, readout: str | None = None) -> Tensor:
        """Returns a score for each class.

        With the default readout, the scores are the logits.

        Args:
            x: A batch of raw samples, with their channels first. The model standardises them itself.
            task: The task whose classes to score. If all tasks share one head, all classes so far are scored.
            readout: The name of the readout to use. By default it is the first.
        """
        readout = readout or self.readout_names[0]
        require_tasks("task", [task], len(self.layout.outputs))
        require_choice("readout", readout, self.readout_names)
        require(
            self.layout.dtype != "torch.uint8" or not x.is_floating_point(),
            "this model takes uint8 pixels from 0 to 255, not floats, and standardises them itself",
        )
        _, scores = self.method.scores(x, task, [readout])
        return scores[:, ~self.network.hidden[task]]

    # A training step, in the order of Lightning's calls.

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        steps, flops = self.steps, self.flops
        kind = batch.x.shape, steps.memory.draw_sizes(), self.takes_step(batch_idx)
        flops.steps[kind] += 1
        # Each epoch's second step is always counted, to detect a cost that depends on the data.
        if batch_idx == 1 or kind not in flops.costs:
            self._after_step.enter_context(flops.measuring_step(kind))
        for step in steps.of_part.values():
            step.batch, step.lr = batch, self.stage_optimizer.lr
        if batch.columns:
            steps.lent.watch(batch)
        # Retrieval is not done in `training_step`, which runs in mixed precision, and several times under LBFGS.
        if steps.retrieval:
            steps.replayed = steps.retrieve()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        steps = self.steps
        first, *others = steps.join(batch, steps.replayed) if steps.replayed else [batch]
        loss, steps.outputs = self._loss(first, steps.forward)
        self.epoch.extra_samples += steps.outputs.y.shape[0] - first.y.shape[0]  # A part may have added rows.
        for rows in others:
            further, outputs = self._loss(rows, steps.forward)
            loss = loss + further
            self.epoch.extra_samples += outputs.y.shape[0] - rows.y.shape[0]
        if batch_idx == 0:
            self._stray_weights = StrayWeights(loss, self.stage_optimizer.optimizer, self.method.states.values())
        return loss

    def _loss(self, batch: Batch, forward: Callable[[Batch], Outputs]) -> tuple[Tensor, Outputs]:
        """Lets the parts change the batch, runs the network on it, and adds up the objectives' losses."""
        steps, losses = self.steps.of_part, []
        for key, part in self.method.batch_changers.items():
            batch = completed(part.change_batch(batch, steps[key]), type(part).__name__)
        outputs = forward(batch)
        for key, loss_of in self._losses.items():
            outputs.step = steps[key]
            losses.append(loss_of(outputs))
        total = sum(losses[1:], losses[0])
        if not isinstance(total, Tensor) or total.numel() != 1:
            raise UsageError("an objective must give one number for a batch")
        return total.squeeze() if total.ndim else total, outputs

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._unknown_to_ddp:
            processes.average_gradients(self.trainer.strategy, self._unknown_to_ddp)
        # The loss scaler skips a step whose gradient has overflowed.
        self._is_skipped = getattr(self.trainer.precision_plugin, "scaler", None) is not None and not all(
            each.grad.isfinite().all() for each in self.steps.parameters if each.grad is not None
        )
        if not self._is_skipped:
            for key, update in self.method.updates.items():
                update.gradient(self.steps.of_part[key])
            self._idle_heads.note_gradient()
            self.stage_optimizer.match_layouts()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.method.updates and not self._is_skipped:
            with torch.no_grad(), self._idle_heads.restored():
                for key, update in self.method.updates.items():
                    update.after_step(self.steps.of_part[key])

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if self.steps.offers_rows:
            self.steps.offer(batch, batch_idx)
        self._after_step.close()
        if self.steps.lent.columns:
            self.steps.lent.check_unchanged()
        super().on_train_batch_end(outputs, batch, batch_idx)
        is_due = self.evaluate_every and self.takes_step(batch_idx) and self.global_step % self.evaluate_every == 0
        if is_due and self._can_fit_readout:
            self.allow_validation(self._record_inside_task)
            self._after_validation.enter_context(self._idle_heads.restored())
            self._after_validation.enter_context(seeded(self.seed, "evaluation", self.cursor.task))

    # An epoch.

    @property
    def samples(self) -> SampleStore:
        """The training samples that the current task may use."""
        size = self.learning.batch_size
        return SampleStore(self.stream, self.learner, self.method, self.cursor.task, self.device, size)

    def epoch_batches(self) -> Sequence[Tensor]:
        return self.samples.epoch(self.stage, self.recipe, self.epoch_generator("shuffle"))

    def load_batches(self, batches: Sequence[Tensor]) -> Iterator[Batch]:
        samples = self.samples
        yield from samples.batches(batches, samples.new_task, self.epoch_generator("augment"))

    def parameter_groups(self, recipe: Recipe) -> list[dict[str, Any]]:
        if recipe.backbone_lr is None:
            return super().parameter_groups(recipe)
        backbone = [parameter for parameter in self.network.backbone.parameters() if parameter.requires_grad]
        heads = [*self.network.heads.parameters(), *self.network.parts.parameters()]
        is_split = heads and (backbone or self.cursor.task)  # A part may freeze the backbone later.
        require(is_split, "backbone_lr needs a trainable backbone with a separate head: unset it")
        return [{"params": heads}, {"params": backbone, "lr": recipe.backbone_lr}]

    def may_fuse(self) -> bool:
        # A fused optimizer would leave the gradient that an update sees scaled up.
        return super().may_fuse() and not (self.method.updates and self.trainer.precision == "16-mixed")

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        self._set_modes()
        parameters = self.trained_parameters()
        self.steps = Steps(
            forward=Forward(self.method, self.cursor.task, self.trainer.strategy, self.compiles),
            samples=self.samples,
            stage=self.stage,
            epoch=self.epoch,
            parameters=parameters,
            generator=self.epoch_generator,
            loss=self._loss,
            stepped=partial(self.stage_optimizer.stepped, parameters, clip=self.clip_gradients),
            log=self.training_log.later,
        )
        self._losses = self.method.losses_in(self.stage)
        self._unknown_to_ddp = [
            x for x in parameters if self.trainer.world_size > 1 and x not in self._known_to_ddp
        ]
        self.method.fitted = {}
        self._idle_heads = IdleHeads(self.network.heads, self.method.idle_outputs(self.stage.tasks))

    def _set_modes(self) -> None:
        self.train()
        if self.freeze_backbone:
            self.network.backbone.eval()
        if self.recipe.batch_norm == "frozen":
            self.network.batch_norms().eval()

    def on_train_epoch_end(self) -> None:
        self.memory.follow_slots()
        self._idle_heads.restore()
        self.method.check_states()
        if self.epoch.losses:
            self._stray_weights.check_moved()
        super().on_train_epoch_end()

    def on_epoch_trained(self) -> None:
        self.flops.end_epoch(self.trainer.strategy)
        processes.broadcast(self.trainer.strategy, [*self.buffers(), *self.method.states_of_steps()])
        if self.evaluate == "epoch":
            self._settle_batch_norm()

    def on_stage_end(self) -> None:
        self.flops.costs.clear()
        with self.flops.counting():
            self._settle_batch_norm()

    def _settle_batch_norm(self) -> None:
        """Recomputes BatchNorm's statistics if the stage has had too few steps for them to follow the weights."""
        self._set_modes()
        if self.reestimate_batch_norm is None and batch_norm.updating_layers(self.network):
            steps = self.cursor.epoch * len(self.epoch_batches())
            with seeded(self.seed, "settle", self.cursor.task, self.cursor.stage):
                batch_norm.settle(self.samples, self.stage, self.recipe, steps)

    # A task.

    @property
    def views(self) -> Views:
        return Views(self.samples, self.seed, self.training_log.now)

    def probe(self) -> Probe:
        probe, at_hand, held = self.network_probe(), self.samples.at_hand, self.method.held_out
        probe.held_out = {task: torch.isin(x, held[task]) for task, x in at_hand.items() if len(held.get(task, ()))}
        probe.sample_bytes = lambda: self.stream.sample_bytes + self.views.column_bytes()  # type: ignore[method-assign]
        return probe

    def network_probe(self) -> Probe:
        """The object through which similarity measures and buffers read features, losses and gradients."""
        return ClassifierProbe(self.samples)

    def on_task_start(self) -> None:
        with self.clock.paused():
            self._measure_ahead()
        self.network.reveal(self.cursor.task)
        if self.freeze_backbone and None in self.replay.similarities():
            require(self.probe().has_textures(self.cursor.task), NO_GRADIENT)
        with self.flops.counting():
            self.views.before_task()

    def on_task_stored(self) -> None:
        self.method.fitted = {}
        with self.flops.counting():
            if self.reestimate_batch_norm and not self.plan.memory_stages:
                # No stage follows, so `on_store` should see the network with its final statistics.
                batch_norm.reestimate_from_memory(self.samples, self.seed)
            self.views.on_store()

    def on_task_end(self) -> None:
        method = self.method
        with self.flops.counting():
            if self.reestimate_batch_norm and self.plan.memory_stages:
                batch_norm.reestimate_from_memory(self.samples, self.seed)
            self.views.after_task()
        processes.broadcast(self.trainer.strategy, [*self.parameters(), *self.buffers(), *method.states_of_steps()])
        self.history.state_bytes = max(self.history.state_bytes, method.state_bytes())
        method.end_task()
        # The check computes one sample's features. Their cost is counted for every sample, even if it was cached.
        with self.flops.counting(times=self.stream.sizes[self.cursor.task]):
            features.check_features(self.stream, self.network)
        if self.plan.trains:
            with self.clock.paused():
                self.views.fit_readouts(self.readout_names, self.tasks_learned)
                self.views.calibrate_readouts(self.readout_names, self.tasks_learned)

    # Evaluation.

    @property
    def readout_names(self) -> list[str]:
        return list(self.method.readouts)

    @property
    def _tasks_to_measure(self) -> int:
        """The tasks so far, and in the domain scenario also the next one, which forward transfer needs."""
        looks_ahead = self.scenario == "domain" and self.is_fitting and not self._mid_epoch
        return min(len(self.stream.sizes), self.tasks_learned + looks_ahead)

    @property
    def _can_fit_readout(self) -> bool:
        """Whether the first readout can be used now. One that must be fitted needs some samples first."""
        has_samples = self.learner.plans and (self.memory.slots is None or len(self.memory.slots))
        return bool(has_samples) or not defines(self.method.readouts[self.readout_names[0]], "fit")

    def _tests(self) -> dict[int, Samples]:
        """The test sets to measure now. A frozen backbone's features, if known, take the place of the samples."""
        tests = self.stream.test
        if features := self.stream.store.test_features:
            tests = [replace(test, x=x) for test, x in zip(tests, features, strict=True)]
        return dict(enumerate(tests[: self._tasks_to_measure]))

    def _evaluation_batches(self, tests: dict[int, Samples]) -> Iterator[EvaluationBatch]:
        return evaluation_batches(tests, max(64, self.learning.batch_size), self.trainer.strategy)

    def val_dataloader(self) -> Iterator[EvaluationBatch]:
        return self._evaluation_batches(self._tests())

    predict_dataloader = val_dataloader

    def on_validation_epoch_start(self) -> None:
        readouts, further = self.readout_names, self.further_metrics
        if self.is_fitting and self._mid_epoch:
            readouts, further = readouts[:1], []
        self.views.fit_readouts(readouts, self.tasks_learned)
        if further:
            self.views.calibrate_readouts(readouts, self.tasks_learned)
        are_features = bool(self.stream.store.test_features)
        self._evaluation = Evaluation(self.method, self._tests(), readouts, further, are_features)

    on_test_epoch_start = on_validation_epoch_start

    def validation_step(self, batch: EvaluationBatch, batch_idx: int) -> Tensor:
        return self._evaluation.add(batch)

    def measured_rows(self) -> Rows:
        metrics, learned = self.run_metrics, self.tasks_learned
        by_readout = self._evaluation.answers(self.trainer.strategy)
        self._answers = by_readout[0]
        self.log_for_split({"loss": fmean(means(self._answers, "loss", learned))})
        return {
            prefix + name: row
            for prefix, answers in zip(metrics.prefixes, by_readout, strict=False)
            for name, row in self._evaluation.rows(answers, self._tasks_to_measure, learned).items()
            if any(metric.matrix == name for metric in metrics.stored)
        }

    def _measure_ahead(self) -> None:
        """Measures the network before it trains on the task that is arriving.

        Before the first task, this measures the untrained network on all tasks, for FWT. Before a later task, it
        measures the accuracy on that task, for `acc_next`.
        """
        task, history = self.cursor.task, self.history
        if self.evaluate == "never":
            return
        if task == 0:
            if self.scenario == "domain" and self._can_fit_readout:
                history.untrained = self._accuracies(dict(enumerate(self.stream.test)))
        elif self.layout.shares_outputs and self.learner.plans[-1].trains:
            self.views.fit_readouts(self.readout_names[:1], task)
            accuracy = self._accuracies({task: self.stream.before_training(task)})[task]
            history.next_accuracies = History.padded(history.next_accuracies, task) + History.padded([accuracy], 1)

    def _accuracies(self, tests: dict[int, Samples]) -> list[float]:
        """Measures outside Lightning's validation loop, so that no callback mistakes the values for results."""
        evaluation = Evaluation(self.method, tests, self.readout_names[:1])
        with evaluating(self.network), seeded(self.seed, "evaluation", self.cursor.task):
            for batch in self._evaluation_batches(tests):
                evaluation.add(batch)
        return means(evaluation.answers(self.trainer.strategy)[0], MATRIX, len(self.stream.sizes))

    def record_task(self, rows: Rows) -> None:
        if rows:
            per_class.record(self.history, self.layout, self._answers, self.tasks_learned)
        super().record_task(rows)

    def _record_inside_task(self, rows: Rows) -> None:
        row, self.method.fitted = rows[MATRIX], {}
        if not any(map(math.isnan, row)):  # An old task's test set may be gone.
            self.history.during.append({"step": self.global_step, "task": self.cursor.task, "row": row})
            of_old = {"anytime/acc_old": fmean(row[:-1])} if self.cursor.task else {}
            self.training_log.write({"anytime/acc": fmean(row), **of_old})

    def on_test_start(self) -> None:
        super().on_test_start()
        self.network.reveal(self.cursor.task - 1)  # This hides the classes of an unfinished task.

    on_predict_start = on_test_start

    def predict_step(self, batch: Any) -> Tensor:
        """Returns the scores for a batch of raw samples.

        Args:
            batch: A tensor of samples, or a tuple that begins with one. If the model has a head for each task, the
                tuple must end with the task's number.
        """
        x, task = (batch, None) if isinstance(batch, Tensor) else (batch[0], batch[-1])
        require(
            self.network.shared_head or isinstance(task, int),
            "this model has a head for each task: make each batch a pair of samples and their task's number",
        )
        with torch.autocast(self.device.type, enabled=False):
            return self(x, task if isinstance(task, int) else 0)

    # Building.

    @property
    def _is_pretrained(self) -> bool:
        return getattr(self.backbone, "is_pretrained", False)

    def setup(self, stage: str) -> None:
        if stage == "predict" and self.trainer.datamodule is None:
            return
        super().setup(stage)
        stream = self.stream = self.adapt_stream(self.stream)
        for part in self.method.parts.values():
            require(
                stream.store.augment or not part.needs_augmentation,
                f"{type(part).__name__} compares two views of a sample: set data.augment",
            )
        require(
            stream.tokenized_for in (None, describe(self.backbone)),
            "this stream holds the tokens of another backbone: make a new one",
        )
        stream.store.to(self.trainer.strategy.root_device)
        parent = None if self.learner.plans else getattr(stream, "parent", None)
        try:
            self._build(stream.layout, parent)
        except MissingWeights as error:
            if parent:
                raise
            self._missing_weights = error  # Lightning has not yet said whether there is a checkpoint.
        if parent and stage == "fit":
            self._extend(parent)
        if self.method.may_skip_weights:
            lightning_internals.allow_unused_parameters(self.trainer)

    def adapt_stream(self, stream: TaskStream) -> TaskStream:
        """Returns the stream to train on. A subclass may return a changed copy."""
        return stream

    def _build(self, layout: Layout, saved: RunState | None = None) -> None:
        """Builds the network, unless a suitable one exists. `saved` is the run whose weights will be loaded."""
        # `setup` builds before Lightning shows the checkpoint, whose backbone may have been built in another way.
        if hasattr(self, "network") and (not saved or self._can_become(saved)):
            require(
                saved or (layout.outputs, layout.classes) == (self.layout.outputs, self.layout.classes),
                "this model was built for other tasks or classes than this stream has: use its own stream",
            )
            return
        self.layout, self.scenario = layout, layout.scenario
        with seeded(self.seed, "weights"):
            network = self.network = self.build_network(layout, saved)
            if self.init:
                initialize(network, self.init)
        network.retire(layout.retired or [])
        if self.outputs == "all" or layout.is_blurry:
            require(network.shared_head, "model.outputs is for a shared head: set data.scenario to class")
            network.opens_all = True
        self.method.build(network, layout.scenario, self.seed)
        for metric in self.further_metrics:  # A metric that cannot work should fail before training.
            metric.of(torch.eye(2, network.num_outputs).double().softmax(1), torch.arange(2))
        if hasattr(self, "settings") and self.settings["trainer"]["precision"] == "64-true":
            self.double()  # Lightning does so only after a checkpoint has been rounded to float32.

    def _can_become(self, saved: RunState) -> bool:
        """Whether the current network is the checkpoint's, or can grow into it."""
        return saved.network["blueprint"] == self.network.blueprint and self.method.expanded <= saved.cursor.task

    def build_network(self, layout: Layout, saved: RunState | None) -> Network:
        """Builds the backbone and the output layer.

        Args:
            layout: Describes the stream's samples, tasks and classes.
            saved: The run whose weights are about to be loaded, if there is one.
        """
        given, arguments = self.backbone, layout.network_arguments()
        require(layout.is_text or not isinstance(given, TextEncoder), "TextEncoder needs texts: set data.text")
        if isinstance(given, nn.Module):
            backbone = copy.deepcopy(given)  # So that one module can start several runs from the same weights.
        elif saved:
            backbone = given.build_for_checkpoint(layout.shape, blueprint=saved.network["blueprint"])
        else:
            backbone = given.build(layout.shape)
        if getattr(given, "normalizes_itself", False):
            arguments |= {"mean": [0.0], "std": [layout.brightest_pixel()]}
        network = Network(backbone, **arguments, head=self.head)
        if self.freeze_backbone:
            backbone.requires_grad_(False)
        return network

    def _extend(self, parent: RunState) -> None:
        """Loads the finished run that the stream extends, and grows its state to the new tasks and outputs."""
        parent = replace(copy.deepcopy(parent), layout=self.layout, fingerprint=None, is_fork_point=True)
        parent.settings["data"] = self.settings["data"]
        require(
            parent.initial_weights or not self.replay.from_scratch,
            f"{type(self.replay).__name__} needs the initial weights, which the parent run did not keep",
        )
        has_sums = any(isinstance(each, FromSums) for each in self.method.readouts.values())
        require(
            not has_sums or parent.weights["network.heads.weight"].shape[1] == self.network.num_features,
            "the table has new inputs, which this backbone passes on as new features, but the readout has sums "
            "only for the old features: start a new run, with a hidden layer",
        )
        self.go_on_from(parent)
        comparison.check_fork(parent, self.learner)
        inherit(self, parent.weights)
        if not self.finished:  # An extension that only removes keeps its figures, and its readouts' fits.
            self.history.grow([len(test.y) for test in self.stream.test])
            self.method.grow(parent.weights["network.hidden"].shape[1])
        # The stream holds the samples that are left after any removal.
        self.memory.drop(
            [x[~torch.isin(x, self.stream.positions(task))] for task, x in enumerate(self.memory.kept)]
        )
        self.samples.drop_unkept_columns()
        self.method.forget_retired()
        self.network.reveal(self.cursor.task - 1)

    def configure_model(self) -> None:
        super().configure_model()
        avoid_channels_last(self, self.trainer.strategy.root_device)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.history.test_sizes = self.history.test_sizes or [len(test.y) for test in self.stream.test]
        if not self.finished:
            self.flops.try_on(self.network)
        # DDP does not average the gradient of a parameter that a part adds or unfreezes later.
        self._known_to_ddp = set(self.trained_parameters())
        # Features are computed in advance only for our own `Network`, whose heads are known to read them.
        if (
            self.freeze_backbone
            and not (self.finished or self.stream.store.augment)
            and not self.network.takes_task
            and type(self.network) is Network
        ):
            code = [x for name, x in self.content.items() if name == "model" or name.startswith("model.backbone")]
            # Only a pretrained backbone has the same weights in other runs, so only its features are cached.
            identity = [describe(self.backbone), code] if self._is_pretrained else None
            self._after_fit.callback(setattr, self, "stream", self.stream)  # The features are for this fit alone.
            self.stream = features.with_features(self.stream, self.network, identity, self.trainer)
        if self.cursor.task < len(self.learner.plans):  # The run is resuming in the middle of a task.
            self.network.reveal(self.cursor.task)
            self.method.make_teacher(self.learner.learned_tasks(self.cursor.task))

    def check_before_training(self) -> None:
        if self._missing_weights:
            raise self._missing_weights
        check_bfloat16(self.network, self.trainer.precision, self.trainer.strategy.root_device)

    # Results and checkpoints.

    def notes(self) -> list[str]:
        notes = super().notes() + self.method.notes()
        normalizes_itself = getattr(self.backbone, "normalizes_itself", False)
        if self._is_pretrained and not (self.layout.is_text or normalizes_itself):
            notes.append("Imported weights get this run's image size and scaling. Pretrained uses their own.")
        if normalizes_itself and self.stream.scaling not in (Standardization(), Standardization("none")):
            notes.append("data.standardize, mean and std have no effect: this backbone normalises its own input.")
        if missed := self.history.never_predicted:
            notes.append(f"These rare classes are never predicted, which ACC hardly shows: {listed(missed)}.")
        if self.evaluate_every and self.finished and not self.history.during:
            notes.append("model.evaluate_every is more than the run's steps, so nothing was measured inside tasks.")
        return notes

    def memory_bytes(self) -> int:
        return super().memory_bytes() + self.method.stored_columns.nbytes

    def run_state(self) -> RunState:
        return replace(
            super().run_state(), layout=self.layout, network=self.network.record(), method=self.method.state_dict()
        )

    def load_run_state(self, saved: RunState) -> None:
        super().load_run_state(saved)
        if saved.layout is None:
            raise UsageError("this checkpoint is not a classifier's")
        self._build(saved.layout, saved)
        require(
            (saved.layout.outputs, saved.layout.heads) == (self.layout.outputs, self.layout.heads),
            "this checkpoint's outputs do not follow the benchmark's labels and task labels: train it again",
        )
        self.method.load_state_dict(saved.method)
        repeat_expansions(self.method, self.learner, self.cursor.task, self.seed)
        comparison.check_layer_names(saved.weights, self.state_dict())
        self.network.load_record(saved.network)
        if saved.initial_weights or not self.replay.from_scratch:
            self._missing_weights = None
        before = list(always_iterable(saved.arguments("model").get("readout"), base_type=dict))
        for name, readout in self.method.readouts.items():
            if describe(readout) not in before:
                self.method.fitted.pop(name, None)
