"""What objectives, updates and readouts have in common."""

from abc import ABC
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from cl_replay.errors import require
from cl_replay.replay.initial_weights import grown
from cl_replay.replay.parts.access import Batch, Step, Tensors, View
from cl_replay.replay.plan import Strategy
from cl_replay.replay.recipe import Recipe
from cl_replay.settings.description import Configurable


@dataclass
class Combination:
    """The choices that a part is used with."""

    strategy: Strategy
    freeze_backbone: bool
    reestimate_batch_norm: bool
    learning: Recipe
    retrieval: Any = None
    is_online: bool = False
    """Whether the buffer is."""
    head: str = "Linear"
    """The class of the output layer. Empty for a model that has its own."""
    parts: Sequence["Part"] = ()
    """All objectives, updates and readouts, and the retrieval."""
    classes: Sequence[int] = ()
    """How many each task has. Empty until the data has been read."""
    opens_all: bool = False
    """Whether a shared head uses all of its outputs from the start. False until then."""

    def require_learning_in_turn(self, part: "Part") -> None:
        who, strategy = type(part).__name__, type(self.strategy).__name__
        require(self.strategy.learns_in_turn, f"{who} preserves earlier learning, and {strategy} builds on none")

    def require_own_weights(self, part: "Part") -> None:
        """Refuses an update, such as `WeightAverage`, that would evaluate other weights than `part` means."""
        for other in self.parts:
            require(
                other is part
                or not (hasattr(other, "evaluation_weights") and defines(other, "evaluation_weights")),
                f"{type(other).__name__} evaluates other weights than those of {type(part).__name__}: keep one",
            )


class Part(Configurable, ABC):
    """Holds its settings and nothing else. What it must remember goes into columns, or into `view.state`."""

    needs_features = False
    """Whether to refuse a model whose features we cannot find."""
    needs_layers: Sequence[str] = ()
    """Names within the backbone, whose outputs are then in `Outputs.layers`."""
    needs_augmentation = False
    """Whether it calls `Step.again`, and so means nothing on a stream that is not augmented."""
    changes_logits = False
    """Whether the network's logits pass through this part's module: in training, evaluation and export alike."""

    def check(self, scenario: str) -> None:
        """Refuse a scenario in which this part means nothing."""

    def check_with(self, others: Combination) -> None:
        """Refuse other choices beside which this part means nothing. Called again once the data is known."""

    def notes(self, others: Combination) -> list[str]:
        """What a reader of the results should be told."""
        return []

    def build(self, network: Any) -> nn.Module | None:
        """A module to train and save with the network. It is found again as `step.module` or `view.module`."""
        return None

    def expand(self, network: Any, task: int) -> nn.Module | None:
        """Changes the network's shape as a task arrives. A module that it returns replaces the part's own.

        It is called again for each task when a checkpoint is loaded, so the shapes must not depend on the weights.
        """
        return None

    def hold_out(self, view: View) -> Tensor | None:
        """For each sample of the memory and the new task, whether to keep it out of this task's training."""
        return None

    def before_task(self, view: View) -> Tensors:
        """Columns for the memory and the new task's samples. They last until the task ends."""
        return {}

    def change_batch(self, batch: Batch, step: Step) -> Batch:
        """The batch to train on in place of this one."""
        return batch

    def on_store(self, view: View) -> Tensors:
        """Columns for the samples that have just entered the memory. They last as long as their samples."""
        return {}

    def after_task(self, view: View) -> None:
        """After the task's last stage and before its evaluation, with all of its samples and the memory."""

    def state_bytes(self, state: Tensors) -> int:
        """What the part stores besides its module, its columns and any teacher, which the engine counts."""
        return sum(value.nbytes for value in state.values())

    def grow(self, state: Tensors, before: int, now: int) -> None:
        """When an extension raises the number of outputs. By default, what is named after the heads gets zeros."""
        for name, value in state.items():
            if name.endswith(("heads.weight", "heads.bias")):
                state[name] = grown(value, [len(value) + now - before, *value.shape[1:]])


def defines(part: Part, hook: str) -> bool:
    """Whether the part has its own form of one of the hooks that do nothing by default."""
    first = next(each for each in reversed(type(part).__mro__) if hook in vars(each) and issubclass(each, Part))
    return getattr(type(part), hook) is not getattr(first, hook)
