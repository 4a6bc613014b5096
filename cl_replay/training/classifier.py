"""The continual module for classification."""

import copy
import json
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from cl_replay.data.layout import Layout
from cl_replay.data.readers.reading import listed
from cl_replay.data.task_stream import TaskStream
from cl_replay.devices import avoid_channels_last
from cl_replay.errors import require, require_choice, require_tasks
from cl_replay.metric_table import MATRIX
from cl_replay.models.backbones import Backbone, MissingWeights, ResNet18
from cl_replay.models.heads import Linear, OutputLayer
from cl_replay.models.initialization import initialize
from cl_replay.models.network import Network
from cl_replay.models.text import TextEncoder
from cl_replay.replay.access import Batch
from cl_replay.replay.buffers import Buffer, PerClass
from cl_replay.replay.initial_weights import inherit
from cl_replay.replay.objectives import CrossEntropy, Objective
from cl_replay.replay.part import Combination, Part, defines
from cl_replay.replay.plan import Strategy
from cl_replay.replay.readouts import Head, Readout
from cl_replay.replay.recipe import Recipe, ReviewRecipe
from cl_replay.replay.retrieval import Retrieval, Uniform
from cl_replay.replay.similarity import Probe
from cl_replay.replay.strategies import Concurrent
from cl_replay.replay.updates import Update
from cl_replay.seeding import seeded
from cl_replay.settings import describe
from cl_replay.training import checkpoints, comparison, guards, lightning_internals
from cl_replay.training.classification import evaluation, features, per_class
from cl_replay.training.classification.between_stages import BetweenStages
from cl_replay.training.classification.further_metrics import further_metrics
from cl_replay.training.classification.method import Method
from cl_replay.training.classification.probe import ClassifierProbe
from cl_replay.training.classification.sample_store import SampleStore
from cl_replay.training.classification.stage_run import StageRun
from cl_replay.training.continual import ContinualModule, Evaluate
from cl_replay.type_checks import UNCHECKED

NO_GRADIENT = "a frozen backbone has no gradient: set model.replay.similarity to FeatureDistance"


class Classifier(ContinualModule):
    """A backbone with heads, trained on a `TaskStream`.

    Args:
        replay: Which tasks are trained together, and in what order.
        buffer: What is kept of old tasks.
        backbone: ResNet18, ResNet7, ResNet32, MLP, Pretrained, TextEncoder, Imported, or a module giving features.
        objective: The loss, or a list whose losses add up.
        learning: The recipe for stages that learn the new task.
        review: The recipe for reviews of the memory.
        freeze_backbone: Train the heads alone, with the backbone in evaluation mode.
        reestimate_batch_norm: After each task, replace BatchNorm's statistics by those of the whole memory.
        evaluate: When to measure accuracy.
        seed: For weights, shuffles and the buffer. By default the run's seed.
        update: What happens to the gradient or the weights in each step, or a list that applies in order.
        readout: How features become a prediction, or a list to measure side by side. The first is the run's own.
        retrieval: Which kept samples join each step. With an online buffer, by default a uniform draw of a batch.
        outputs: With a shared head, train and choose among the classes `seen` so far, or `all` from the start.
        init: How linear and convolutional layers start, with zero biases. By default as their constructors choose.
        evaluate_every: Measure accuracy inside tasks too, after every so many optimizer steps.
        head: The output layer: Linear or Cosine.
        first_task: The recipe for learning task 0, in place of `learning`, of which it takes no setting.
        metrics: Further ones to measure: top5, macro_f1, balanced_accuracy, auroc, or torchmetrics classes.
    """

    stream_class = TaskStream
    measure = "accuracy"
    compiles = False
    """Whether training steps run the network through `torch.compile`. Evaluation and probes never do."""
    stream: TaskStream
    layout: Layout
    network: Network
    method: Method
    _run: StageRun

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
        retrieval: Retrieval | None = None,
        outputs: Literal["seen", "all"] = "seen",
        init: Literal["xavier", "kaiming"] | None = None,
        evaluate_every: int | None = None,
        head: OutputLayer = Linear(),
        first_task: Recipe | None = None,
        metrics: Annotated[list, UNCHECKED] | None = None,
    ) -> None:
        self.head, self.first_task, self.further_metrics = head, first_task, further_metrics(metrics)
        self.asked_metrics = {metric.name: metric.higher_is_better for metric in self.further_metrics}
        self.objective, self.update, self.readout = objective, update, readout
        self.retrieval, self.outputs, self.init, self.evaluate_every = retrieval, outputs, init, evaluate_every
        self.freeze_backbone, self.reestimate_batch_norm = freeze_backbone, reestimate_batch_norm
        super().__init__(replay, buffer, learning, review, evaluate, seed)
        self.history.train_flops = 0
        self._backbone = [backbone]  # In a list, or a module would count among the weights twice.
        self._missing_weights: MissingWeights | None = None
        self.unknown_to_ddp: set[nn.Parameter] = set()
        """The parameters that were frozen when DDP took the model. A part may unfreeze them."""
        self._blueprint: dict[str, Any] | None = None
        self._check_settings()

    def _check_settings(self) -> None:
        require(
            self.init is None or not (self.freeze_backbone or self._is_pretrained),
            "model.init would replace the backbone's pretrained or frozen weights",
        )
        if self.evaluate_every is not None:
            require(self.evaluate_every > 0, f"model.evaluate_every must be above 0, not {self.evaluate_every}")
            require(self.evaluate in ("task", "stage"), "model.evaluate_every needs model.evaluate task or stage")

    def assemble(self) -> None:
        super().assemble()
        retrieval, is_online = self.retrieval, self.memory.buffer.is_online
        if retrieval is None and is_online:
            retrieval = Uniform(self.learning.batch_size)
        flags = self.freeze_backbone, self.reestimate_batch_norm
        others = Combination(self.replay, *flags, self.learning, retrieval, is_online, type(self.head).__name__)
        self.method = Method(
            self.objectives(), self.update, self.readout, others, getattr(self.memory.buffer, "sees_steps", False)
        )
        for name, given in (("replay", self.replay), ("buffer", self.buffer)):
            require(
                not isinstance(given, Part) or any(type(given) is type(part) for part in self.method.given),
                f"as model.{name}, {type(given).__name__} is not called as a part: give it as model.update too",
            )
        if self.freeze_backbone:
            require(not self.reestimate_batch_norm, "reestimate_batch_norm would change a frozen backbone")
            require(not any(each and each.needs_gradient for each in self.replay.similarities()), NO_GRADIENT)

    def objectives(self) -> list[Objective]:
        return list(self.objective) if isinstance(self.objective, list | tuple) else [self.objective]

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

    # The objects that do the work.

    @property
    def samples(self) -> SampleStore:
        task, size = self.cursor.task, self.learning.batch_size
        return SampleStore(self.stream, self.learner, self.method, task, self.device, size)

    @property
    def between_stages(self) -> BetweenStages:
        return BetweenStages(self.network, self.samples, self.seed, self.log_now)

    @property
    def tasks_at_hand(self) -> list[int]:
        return self.samples.tasks

    def plain_batches(self, task: int, positions: Tensor | None = None) -> Iterator[Batch]:
        """In order and not augmented. By default, all of the task's samples that are at hand."""
        pool = self.samples.pool([task] if positions is None else {task: positions}, with_columns=False)
        return pool.in_order(self.learning.batch_size)

    def probe(self) -> Probe:
        return ClassifierProbe(self.network, self.plain_batches, self.tasks_at_hand)

    # A task.

    def on_task_start(self) -> None:
        self.network.reveal(self.cursor.task)
        if self.freeze_backbone and None in self.replay.similarities():
            require(self.probe().has_textures(self.cursor.task), NO_GRADIENT)
        with self.counting_flops():
            self.between_stages.before_task()

    def on_task_stored(self) -> None:
        self.method.fitted = {}
        self.method.stored_columns.keep(self.memory.kept)
        with self.counting_flops():
            if self.reestimate_batch_norm and not self.plan.memory_stages:
                self.between_stages.reestimate_statistics()  # The weights are final, and the records are of those.
            self.between_stages.on_store()

    def on_task_end(self) -> None:
        with self.counting_flops():
            if self.reestimate_batch_norm and self.plan.memory_stages:
                self.between_stages.reestimate_statistics()
            self.between_stages.after_task()
        if self.method.defining("after_task"):
            self.equalize([*self.parameters(), *self.tensors_of_each_process()])
        self.history.state_bytes = max(self.history.state_bytes, self.method.state_bytes(self.network))
        self.method.end_task()
        # The check computes one sample's features, so this counts the task's, wherever they came from.
        with self.counting_flops(times=self.stream.sizes[self.cursor.task]):
            features.check_features(self.stream, self.network)
        if self.plan.trains:
            with self.clock.paused():
                self.between_stages.fit_readouts(self.samples.tasks, self.readout_names)

    # An epoch.

    @property
    def retrieves(self) -> bool:
        """Whether this stage's batches are of new rows alone, to which each step adds its replayed ones."""
        return self.method.retrieval is not None and self.learner.count_rows(self.planned_stage)[0] > 0

    def stage_positions(self) -> dict[int, Tensor]:
        return self.samples.trained([self.cursor.task] if self.retrieves else self.planned_stage.tasks)

    def epoch_batches(self) -> list[Tensor]:
        sizes = [len(own) for own in self.stage_positions().values()]
        require(sum(sizes), f"every sample of a stage of task {self.cursor.task} is held out")
        new = sizes[0] if self.learner.count_rows(self.planned_stage)[0] else 0
        batches = self.recipe.batches(new, sum(sizes) - new, self.epoch_generator("shuffle"))
        repeats = self.method.retrieval.steps if self.method.retrieval and self.retrieves else 1
        return [batch for batch in batches for _ in range(repeats)]

    def load_batches(self, batches: list[Tensor]) -> Iterator[Batch]:
        yield from self._run.batches(batches)

    def parameter_groups(self, recipe: Recipe) -> list[dict[str, Any]]:
        if recipe.backbone_lr is None:
            return super().parameter_groups(recipe)
        backbone = [parameter for parameter in self.network.backbone.parameters() if parameter.requires_grad]
        heads = [*self.network.heads.parameters(), *self.network.parts.parameters()]
        is_split = heads and (backbone or self.cursor.task)  # A part may freeze the backbone later.
        require(is_split, "backbone_lr needs our heads on a backbone that is trained: unset it")
        return [{"params": heads}, {"params": backbone, "lr": recipe.backbone_lr}]

    def may_fuse(self) -> bool:
        # A fused optimizer would leave the gradient that an update sees scaled up.
        return super().may_fuse() and not (self.method.updates and self.trainer.precision == "16-mixed")

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        self.train()
        if self.freeze_backbone:
            self.network.backbone.eval()
        if self.recipe.batch_norm == "frozen":
            self.network.batch_norms().eval()
        self.method.fitted = {}
        self.method.appoint_teacher(self.network, self.learned_tasks(self.cursor.task))
        self._run = StageRun(self)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self._run.retrieve(batch)

    def batch_loss(self, batch: Batch) -> Tensor:
        return self._run.loss(batch)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._run.change_gradient()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self._run.after_step()

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self._run.observe(batch, batch_idx)
        if self.evaluate_every and self.global_step % self.evaluate_every == 0:
            self._evaluate_inside_task()

    def on_train_epoch_end(self) -> None:
        self._run.close()
        super().on_train_epoch_end()

    def on_failure(self) -> None:
        if hasattr(self, "_run"):
            self._run.flops.end()
        self.on_fit_end()

    def tensors_of_each_process(self) -> Iterator[Tensor]:
        yield from super().tensors_of_each_process()
        for key in self.method.keys_in_steps:
            yield from self.method.states[key].values()

    # Evaluation.

    def measure_tasks(self, count: int) -> list[float]:
        if not self.learner.plans:
            return self._first_readouts_row(count)
        self.other_rows = {}
        self._measured = self._measure(count, self.readout_names, self.further_metrics)
        for name, measurement in zip(self.readout_names, self._measured, strict=True):
            for matrix in dict.fromkeys(metric.matrix for metric in self.stored_metrics):
                self.other_rows[self.prefix_of(name) + matrix] = measurement.rows[matrix]
        return self.other_rows.pop(MATRIX)

    def on_task_measured(self) -> None:
        per_class.record(self.history, self.stream, self._measured[0], len(self.history.matrix))

    def _first_readouts_row(self, count: int) -> list[float]:
        """Empty while that readout has nothing to be fitted to."""
        name, slots = self.readout_names[0], self.memory.slots
        has_samples = self.learner.plans and (slots is None or len(slots))
        if defines(self.method.readouts[name], "fit") and not has_samples:
            return []
        return self._measure(count, [name])[0].rows[MATRIX]

    def _measure(
        self, count: int, readouts: list[str], further: Sequence[Any] = ()
    ) -> list[evaluation.Measurement]:
        self.between_stages.fit_readouts([task for task in self.samples.tasks if task < count], readouts)
        size = max(64, self.learning.batch_size)
        evaluator = evaluation.Evaluator(self.network, self.method, self.stream, self.trainer, size, further)
        return evaluator.measure(count, min(count, self.cursor.task + 1), readouts)

    def _evaluate_inside_task(self) -> None:
        during, task = self.history.during, self.cursor.task
        if not self.global_step or (during and during[-1]["step"] == self.global_step):
            return  # A gradient is being accumulated, and the weights have not moved.
        with self._run.idle_heads.restored(), lightning_internals.validating(self.trainer):
            with self.clock.paused(), seeded(self.seed, "evaluation", task):
                row = self._first_readouts_row(task + 1)
            self.method.fitted = {}
            if not row or any(map(math.isnan, row)):
                return  # There are no exemplars yet, or an old task's test set is gone.
            during.append({"step": self.global_step, "task": task, "row": row})
            means = {"anytime/acc": row, "anytime/acc_old": row[:-1]}
            self.log_values({name: math.fsum(own) / len(own) for name, own in means.items() if own})
            self.trainer.callback_metrics.update(self.run_metrics.headline(row))

    # Building.

    @property
    def given_backbone(self) -> Backbone | nn.Module:
        return self._backbone[0]

    @property
    def _is_pretrained(self) -> bool:
        return getattr(self.given_backbone, "is_pretrained", False)

    def setup(self, stage: str) -> None:
        if stage == "predict":
            return
        super().setup(stage)
        self._check_settings()
        self.stream = self.adapt_stream(self.stream)
        for part in self.method.given:
            is_served = self.stream.augment or not part.needs_augmentation
            require(is_served, f"{type(part).__name__} compares two views of a sample: set data.augment")
        require(
            self.stream.tokenized_for in (None, describe(self.given_backbone)),
            "this stream holds the tokens of another backbone: make a new one",
        )
        self.history.test_sizes = [len(test.y) for test in self.stream.test]
        self.stream.to(self.trainer.strategy.root_device)
        parent = None if self.learner.plans else getattr(self.stream, "parent", None)
        try:
            self._build(self.stream.layout, parent and parent[checkpoints.KEY])
        except MissingWeights as error:
            if parent:
                raise
            self._missing_weights = error  # Lightning has not yet said whether there is a checkpoint.
        if parent and stage == "fit":
            self._inherit(parent)
        if self.method.defining("build") or any(
            not type(x).__module__.startswith("cl_replay.") for x in self.method.given
        ):
            lightning_internals.allow_unused_parameters(self.trainer)  # A part may skip its module, or freeze one.

    def _inherit(self, parent: dict[str, Any]) -> None:
        """Forks from the run that the stream extends, and lets each owner grow to the new tasks and outputs."""
        saved, test_sizes = copy.deepcopy(parent[checkpoints.KEY]), self.history.test_sizes
        comparison.check_for_inference(saved, {"model": describe(self)})
        require(
            saved["initial_weights"] or not self.replay.from_scratch,
            f"{type(self.replay).__name__} needs the initial weights, which the parent run did not keep",
        )
        saved["settings"]["data"] = self.settings()["data"]
        saved |= {"fingerprint": self.stream.fingerprint, "layout": self._layout_text}
        self.on_load_checkpoint({**parent, checkpoints.KEY: saved, checkpoints.FORK_POINT: True})
        comparison.check_fork(saved, self.learner)
        inherit(self, parent["state_dict"])
        if not self.finished:  # An extension that only removes keeps its figures, and its readouts' fits.
            self.history.grow(test_sizes)
            self.method.grow(parent["state_dict"]["network.hidden"].shape[1], self.network.num_outputs)
        self.method.forget(self.memory, self.stream.removed, self.network.retired, self.network.num_outputs)  # type: ignore[attr-defined]
        self.network.reveal(self.cursor.task - 1)
        self.stage_optimizer.grow(self, lambda kind: self.parameter_groups(self.recipes[kind]))

    def adapt_stream(self, stream: TaskStream) -> TaskStream:
        return stream

    def configure_model(self) -> None:
        super().configure_model()
        avoid_channels_last(self, self.trainer.strategy.root_device)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # The first hook after a checkpoint would have been loaded, and before the run gets a folder.
        if self._missing_weights:
            raise self._missing_weights
        return super().configure_optimizers()

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.trainer.world_size > 1:
            self.unknown_to_ddp = set(self.parameters()) - set(self.trained_parameters())
        if not self.finished:
            self._compute_features()

    def on_test_start(self) -> None:
        self.network.reveal(self.cursor.task - 1)  # Not the classes of an unfinished task.
        self._compute_features()

    def _compute_features(self) -> None:
        # Another class of network may not put its heads on its features.
        if self.freeze_backbone and not self.stream.augment and type(self.network) is Network:
            code = [x for name, x in self.content.items() if name == "model" or name.startswith("model.backbone")]
            # Only a pretrained backbone's weights come again, so only its features are cached.
            identity = [describe(self.given_backbone), code] if self._is_pretrained else None
            self.stream = features.with_features(self.stream, self.network, identity, self.trainer)

    def _build(self, layout: Layout, saved: dict[str, Any] | None = None) -> None:
        """`saved` is our part of a checkpoint whose weights are about to be loaded."""
        # `setup` builds before Lightning shows the checkpoint, whose backbone may have been built in another way.
        if hasattr(self, "network") and (not saved or saved.get("blueprint") == self.network.blueprint):
            require(
                saved or (layout.outputs, layout.classes) == (self.layout.outputs, self.layout.classes),
                "this model's outputs stand for other tasks or classes than this stream's: give it its own stream",
            )
            return
        self.layout, self.scenario = layout, layout.scenario
        self._layout_text = json.dumps(vars(layout))  # torch.save is slow on many small values.
        self._blueprint = saved and {"blueprint": saved.get("blueprint")}
        with seeded(self.seed, "weights"):
            self.network = self.build_network(layout)
            if self.init:
                initialize(self.network, self.init)
        self.network.retire(layout.retired or [])
        if self.outputs == "all" or layout.is_blurry:
            require(layout.scenario != "task", "model.outputs is for a shared head: set data.scenario to class")
            self.network.opens_all = True
        self.method.build(layout.scenario, self.network, self.seed)
        for metric in self.further_metrics:  # So that one which cannot work fails before training.
            metric.of(torch.eye(2, self.network.num_outputs).double().softmax(1), torch.arange(2))
        if lightning_internals.has_trainer(self):
            if self.trainer.state.fn == "fit":
                guards.check_bfloat16(self.trainer, self.network)
            if self.trainer.precision == "64-true":
                self.double()  # Lightning does so only after a checkpoint has been rounded to float32.

    def build_network(self, layout: Layout) -> Network:
        given, arguments = self.given_backbone, layout.network_arguments()
        require(
            layout.is_text or not isinstance(given, TextEncoder),
            "TextEncoder needs a column of texts: set data.text",
        )
        if isinstance(given, nn.Module):
            backbone = copy.deepcopy(given)  # So that one module can start several runs from the same weights.
        else:
            saved = self._blueprint
            backbone = given.build_for_checkpoint(layout.shape, **saved) if saved else given.build(layout.shape)
            if given.normalizes_itself:
                arguments |= {"mean": [0.0], "std": [layout.brightest_pixel()]}
        network = Network(backbone, **arguments, head=self.head)
        if self.freeze_backbone:
            backbone.requires_grad_(False)
        return network

    # Results and checkpoints.

    def notes(self) -> list[str]:
        notes = [*super().notes(), *self.method.notes()]
        if self.scenario == "class" and min(map(len, self.layout.outputs)) == 1:
            notes.append("A task with one class is always right in task-IL ACC.")
        if self._is_pretrained and not (
            self.layout.is_text or getattr(self.given_backbone, "normalizes_itself", False)
        ):
            notes.append("Imported weights get samples at our size and scale. Pretrained gives a network its own.")
        is_scaled = self.stream.mean is not None or self.stream.standardize in ("all", "first_task")
        if is_scaled and getattr(self.given_backbone, "normalizes_itself", False):
            notes.append("data.standardize, mean and std have no effect: this backbone normalises its own input.")
        if missed := self.history.never_predicted:
            notes.append(f"These rare classes are never predicted, which ACC hardly shows: {listed(missed)}.")
        if self.evaluate_every and self.finished and not self.history.during:
            notes.append("model.evaluate_every is more than the run's steps, so nothing was measured inside tasks.")
        return notes

    def memory_bytes(self) -> int:
        return super().memory_bytes() + self.method.column_bytes

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.KEY] |= {
            "layout": self._layout_text,
            **self.network.record(),
            "frozen": ["network.backbone."] if self.freeze_backbone else [],
            "method": self.method.state_dict(),
            "method_constants": self.method.constants(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        saved = checkpoint[checkpoints.KEY]
        layout = Layout(**json.loads(saved["layout"]))
        self._build(layout, saved)
        require(
            (layout.outputs, layout.heads) == (self.layout.outputs, self.layout.heads),
            "this checkpoint's outputs do not follow the benchmark's labels and task labels: train it again",
        )
        comparison.check_layer_names(checkpoint["state_dict"], self.state_dict())
        self.network.load_record(saved)
        if saved["initial_weights"] or not self.replay.from_scratch:
            self._missing_weights = None
        self.method.load_state_dict(saved["method"], saved["method_constants"])
        before = saved["settings"]["model"]["init_args"].get("readout")
        for name, readout in self.method.readouts.items():
            if describe(readout) not in (before if isinstance(before, list) else [before]):
                self.method.fitted.pop(name, None)
