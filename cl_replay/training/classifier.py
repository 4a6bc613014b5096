"""The continual module for classification."""

import copy
import json
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cl_replay.data.layout import Layout
from cl_replay.data.readers.reading import listed
from cl_replay.data.task_stream import TaskStream
from cl_replay.devices import avoid_channels_last
from cl_replay.errors import require, require_choice, require_tasks
from cl_replay.metric_table import MATRIX, TASK_IL_MATRIX
from cl_replay.models.backbones import Backbone, MissingWeights, ResNet18
from cl_replay.models.initialization import initialize
from cl_replay.models.network import Network
from cl_replay.replay import (
    Buffer,
    Combination,
    CrossEntropy,
    Head,
    Objective,
    PerClass,
    Readout,
    Recipe,
    Retrieval,
    ReviewRecipe,
    Uniform,
    Update,
)
from cl_replay.replay.plan import Strategy
from cl_replay.replay.strategies import Concurrent
from cl_replay.seeding import seeded
from cl_replay.settings import describe
from cl_replay.training import checkpoints, comparison, guards, lightning_internals
from cl_replay.training.classification import evaluation
from cl_replay.training.classification.method import Method
from cl_replay.training.classification.sharing import Sharing
from cl_replay.training.classification.stages import NO_GRADIENT
from cl_replay.training.extension.growth import grown_checkpoint
from cl_replay.training.run_state import Evaluate


class Classifier(Sharing):
    """A backbone with heads, trained on a `TaskStream`.

    Args:
        replay: Which tasks are trained together, and in what order.
        buffer: What is kept of old tasks.
        backbone: ResNet18, MLP, Pretrained, Imported, or any module that turns samples into features.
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
    """

    stream_class = TaskStream
    measure = "accuracy"
    choices = (
        *Sharing.choices,
        "objective",
        "update",
        "readout",
        "retrieval",
        "freeze_backbone",
        "reestimate_batch_norm",
    )
    layout: Layout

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
    ) -> None:
        self.objective, self.update, self.readout = objective, update, readout
        self.retrieval, self.outputs, self.init, self.evaluate_every = retrieval, outputs, init, evaluate_every
        self.freeze_backbone, self.reestimate_batch_norm = freeze_backbone, reestimate_batch_norm
        super().__init__(replay, buffer, learning, review, evaluate, seed)
        self._backbone = [backbone]  # In a list, or a module would count among the weights twice.
        self._missing_weights: MissingWeights | None = None
        if init is not None:
            is_trained = freeze_backbone or getattr(backbone, "is_pretrained", False)
            require(not is_trained, "model.init would replace the backbone's pretrained or frozen weights")
        if evaluate_every is not None:
            require(evaluate_every > 0, f"model.evaluate_every must be above 0, not {evaluate_every}")
            require(evaluate in ("task", "stage"), "model.evaluate_every needs model.evaluate task or stage")

    def assemble(self) -> None:
        super().assemble()
        learning, retrieval = self.recipes["learning"], self.retrieval
        is_online = self.memory.buffer.is_online
        if retrieval is None and is_online:
            retrieval = Uniform(learning.batch_size)
        others = Combination(
            self.replay, self.freeze_backbone, self.reestimate_batch_norm, learning, retrieval, is_online
        )
        self.method = Method(self.objectives(), self.update, self.readout, others)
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

    def measure_tasks(self, count: int) -> list[float]:
        if not self.learner.plans:
            return self._first_readouts_row(count)
        accuracies = self._accuracies(count, self.readout_names)
        self.other_rows = {}
        for name, (own, task_il) in zip(self.readout_names, accuracies, strict=True):
            self.other_rows[self.prefix_of(name) + MATRIX] = own
            if self.scenario == "class":
                self.other_rows[self.prefix_of(name) + TASK_IL_MATRIX] = task_il
        return self.other_rows.pop(MATRIX)

    # Building.

    def setup(self, stage: str) -> None:
        if stage == "predict":
            return
        super().setup(stage)
        self.stream = self.adapt_stream(self.stream)
        self.history.test_sizes = [len(test.y) for test in self.stream.test]
        self.stream.to(self.trainer.strategy.root_device)
        if (parent := getattr(self.stream, "parent", None)) and not self.learner.plans:
            self._inherit(parent, stage)
            return
        try:
            self._build(self.stream.layout)
        except MissingWeights as error:
            self._missing_weights = error  # Lightning has not yet said whether there is a checkpoint.

    def _inherit(self, parent: dict[str, Any], stage: str) -> None:
        saved = parent[checkpoints.KEY]
        self._build(self.stream.layout, saved)
        if stage == "fit":
            comparison.check_for_inference(saved, {"model": describe(self)})  # Before any weights are joined.
            checkpoint = grown_checkpoint(parent, self)
            self.on_load_checkpoint(checkpoint)
            comparison.check_fork(saved, self.learner)
            self.load_state_dict(checkpoint["state_dict"])

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self._knows_features and not self.finished:
            self._compute_features(self._backbone_identity(), with_training=True)

    def configure_model(self) -> None:
        super().configure_model()
        avoid_channels_last(self, self.trainer.strategy.root_device)

    def adapt_stream(self, stream: TaskStream) -> TaskStream:
        return stream

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # The first hook after a checkpoint would have been loaded, and before the run gets a folder.
        if self._missing_weights:
            raise self._missing_weights
        return super().configure_optimizers()

    def on_test_start(self) -> None:
        self.network.reveal(self.cursor.task - 1)  # Not the classes of an unfinished task.
        if self._knows_features:
            self._compute_features(self._backbone_identity(), with_training=False)

    @property
    def _knows_features(self) -> bool:
        """Whether they can be computed in advance. Another class of network may not put its heads on them."""
        return self.freeze_backbone and not self.stream.augment and type(self.network) is Network

    def _backbone_identity(self) -> Any:
        """Its settings and its code, if it is pretrained. Other weights do not come again."""
        if not self._is_pretrained:
            return None
        code = {name: digest for name, digest in self.content.items() if name.startswith("model.backbone")}
        return [describe(self._backbone[0]), code, self.content.get("model")]

    @property
    def _is_pretrained(self) -> bool:
        return getattr(self._backbone[0], "is_pretrained", False)

    def _build(self, layout: Layout, saved: dict[str, Any] | None = None) -> None:
        """`saved` is our part of a checkpoint whose weights are about to be loaded."""
        if hasattr(self, "network"):
            require(
                saved or (layout.outputs, layout.classes) == (self.layout.outputs, self.layout.classes),
                "this model's outputs stand for other tasks or classes than this stream's: give it its own stream",
            )
            return
        self.layout, self.scenario, self._saved = (
            layout,
            layout.scenario,
            saved and {"blueprint": saved.get("blueprint")},
        )
        self._layout_text = json.dumps(vars(layout))  # torch.save is slow on many small values.
        with seeded(self.seed, "weights"):
            self.network = self.build_network(layout)
            if self.init:
                initialize(self.network, self.init)
        if self.outputs == "all" or layout.is_blurry:
            require(layout.scenario != "task", "model.outputs is for a shared head: set data.scenario to class")
            self.network.opens_all = True
        self.method.check(layout.scenario, self.network)
        if lightning_internals.has_trainer(self):
            if self.trainer.state.fn == "fit":
                guards.check_bfloat16(self.trainer, self.network)
            if self.trainer.precision == "64-true":
                self.double()  # Lightning does so only after a checkpoint has been rounded to float32.

    def build_network(self, layout: Layout) -> Network:
        [given], arguments = self._backbone, layout.network_arguments()
        if isinstance(given, nn.Module):
            backbone = copy.deepcopy(given)  # So that one module can start several runs from the same weights.
        else:
            backbone = (
                given.build_for_checkpoint(layout.shape, **self._saved)
                if self._saved
                else given.build(layout.shape)
            )
            if given.normalizes_itself:
                arguments |= {"mean": [0.0], "std": [layout.brightest_pixel()]}
        network = Network(backbone, **arguments)
        if self.freeze_backbone:
            backbone.requires_grad_(False)
        return network

    # Results and checkpoints.

    def notes(self) -> list[str]:
        notes = [*super().notes(), *self.method.notes()]
        if self.scenario == "class" and min(map(len, self.layout.outputs)) == 1:
            notes.append("A task with one class is always right in task-IL ACC.")
        if self._is_pretrained and not getattr(self._backbone[0], "normalizes_itself", False):
            notes.append("Imported weights get samples at our size and scale. Pretrained gives a network its own.")
        is_scaled = self.stream.mean is not None or self.stream.standardize in ("all", "first_task")
        if is_scaled and getattr(self._backbone[0], "normalizes_itself", False):
            notes.append("data.standardize, mean and std have no effect: this backbone normalises its own input.")
        if missed := self.history.never_predicted:
            notes.append(f"These rare classes are never predicted, which ACC hardly shows: {listed(missed)}.")
        if self.evaluate_every and self.finished and not self.history.during:
            notes.append("model.evaluate_every is more than the run's steps, so nothing was measured inside tasks.")
        return notes

    def memory_bytes(self) -> int:
        return (
            super().memory_bytes()
            + self.method.stored_columns.nbytes
            + sum(x.nbytes for x in self.method.slot_columns.values())
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.KEY] |= {
            "layout": self._layout_text,
            "blueprint": getattr(self.network.backbone, "blueprint", None),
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
        for name, parameter in self.named_parameters() if saved["fixed_parameters"] is not None else ():
            parameter.requires_grad_(name not in saved["fixed_parameters"])
        if saved["initial_weights"] or not self.replay.from_scratch:
            self._missing_weights = None
        self.method.load_state_dict(saved["method"], saved["method_constants"])
        before = saved["settings"]["model"]["init_args"].get("readout")
        for name, readout in self.method.readouts.items():
            if describe(readout) not in (before if isinstance(before, list) else [before]):
                self.method.fitted.pop(name, None)
