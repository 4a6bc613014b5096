"""The base class of objectives, updates, retrievals and readouts."""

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
    """The other settings of a run, which a part is given in `Part.check_with`.

    Args:
        strategy: The run's strategy.
        freeze_backbone: Whether only the heads are trained.
        reestimate_batch_norm: Whether BatchNorm's statistics are estimated from the memory after each task.
        learning: The recipe for learning stages.
        retrieval: The run's retrieval, or None if it has none.
        is_online: Whether the buffer is an online buffer.
        head: The class name of the output layer. It is empty for a model that has its own output layer.
        parts: All of the run's objectives, updates and readouts, and its retrieval.
        classes: The number of classes in each task. It is empty until the data has been read.
        opens_all: Whether a shared head uses all of its outputs from the start. It is false until the data has been
            read.
    """

    strategy: Strategy
    freeze_backbone: bool
    reestimate_batch_norm: bool
    learning: Recipe
    retrieval: Any = None
    is_online: bool = False
    head: str = "Linear"
    parts: Sequence["Part"] = ()
    classes: Sequence[int] = ()
    opens_all: bool = False

    def require_learning_in_turn(self, part: "Part") -> None:
        """Refuses a strategy, such as `Joint` or `GDumb`, that has no earlier learning for `part` to preserve."""
        who, strategy = type(part).__name__, type(self.strategy).__name__
        require(
            self.strategy.learns_in_turn,
            f"{who} preserves earlier learning, but {strategy} builds on none of the earlier tasks",
        )

    def require_own_weights(self, part: "Part") -> None:
        """Refuses any other part, such as `WeightAverage`, that would replace the weights that `part` has set."""
        others = list(self.parts)
        others.remove(part)  # Only once, since one object may be listed twice.
        for other in others:
            require(
                not (hasattr(other, "evaluation_weights") and defines(other, "evaluation_weights")),
                f"{type(other).__name__} evaluates other weights than those of {type(part).__name__}: keep one",
            )


class Part(Configurable, ABC):
    """The base class of objectives, updates, retrievals and readouts, with the hooks that they all share.

    Every hook does nothing by default. A part keeps only its constructor's arguments on `self`. Anything that it
    must remember goes into columns or into `view.state`, which the run saves in its checkpoints.
    """

    needs_features = False
    """Set this if the part reads features. A model whose features cannot be found is then refused."""
    needs_layers: Sequence[str] = ()
    """The names of layers in the backbone whose outputs the part wants to find in `Outputs.layers`."""
    needs_augmentation = False
    """Set this if the part relies on `Step.again`. A run without augmentation is then refused."""
    changes_logits = False
    """Set this to pass the network's logits through the part's module, in training, evaluation and export alike."""

    def check(self, scenario: str) -> None:
        """Raises `UsageError` if the part makes no sense in this scenario.

        Args:
            scenario: `task`, `class` or `domain`.
        """

    def check_with(self, others: Combination) -> None:
        """Raises `UsageError` if the part makes no sense with the run's other settings.

        It is called when the model is built, and again once the data has been read.

        Args:
            others: The run's other settings.
        """

    def notes(self, others: Combination) -> list[str]:
        """Returns warnings to record in the results.

        Args:
            others: The run's other settings.
        """
        return []

    def build(self, network: Any) -> nn.Module | None:
        """Returns a module to train and save with the network, or None.

        The part finds it again as `step.module` or `view.module`.

        Args:
            network: The run's network, before any training.
        """
        return None

    def expand(self, network: Any, task: int) -> nn.Module | None:
        """Changes the network's shape when a task arrives.

        It is called again for each task when a checkpoint is loaded, so the shapes that it makes must not depend on
        the values of the weights.

        Args:
            network: The network to change.
            task: The number of the task that is arriving, from 0.

        Returns:
            A module that replaces the part's own, or None to keep that.
        """
        return None

    def hold_out(self, view: View) -> Tensor | None:
        """Chooses samples to leave out of all of this task's stages.

        Args:
            view: The samples of the memory, followed by those of the new task.

        Returns:
            A bool for each sample, which is true to hold it out. None holds nothing out.
        """
        return None

    def before_task(self, view: View) -> Tensors:
        """Runs before a task's first stage.

        Args:
            view: The samples of the memory, followed by those of the new task.

        Returns:
            Columns by name, each with a row for every sample of the view. They last until the task ends.
        """
        return {}

    def change_batch(self, batch: Batch, step: Step) -> Batch:
        """Returns the batch to train on in place of this one.

        Args:
            batch: The step's raw samples, before the forward pass.
            step: The current training step.
        """
        return batch

    def on_store(self, view: View) -> Tensors:
        """Runs when samples enter the buffer.

        Args:
            view: The samples that have just entered.

        Returns:
            Columns by name, each with a row for every sample of the view. A row lasts as long as its sample is
            kept.
        """
        return {}

    def after_task(self, view: View) -> None:
        """Runs after a task's last stage and before its evaluation. It may change the weights.

        Args:
            view: The old tasks' memory, followed by all samples of the new task.
        """

    def state_bytes(self, state: Tensors) -> int:
        """Returns the bytes that the part stores. The run itself counts its module, its columns and any teacher.

        Args:
            state: The part's state.
        """
        return sum(value.nbytes for value in state.values())

    def grow(self, state: Tensors, before: int, now: int) -> None:
        """Adapts the part's state in place when an extension adds outputs.

        By default, entries whose names end in `heads.weight` or `heads.bias` are padded with zeros.

        Args:
            state: The part's state.
            before: The number of outputs before the extension.
            now: The number of outputs after it.
        """
        for name, value in state.items():
            if name.endswith(("heads.weight", "heads.bias")):
                state[name] = grown(value, [len(value) + now - before, *value.shape[1:]])


def defines(part: Part, hook: str) -> bool:
    """Returns whether the part overrides this hook."""
    first = next(each for each in reversed(type(part).__mro__) if hook in vars(each) and issubclass(each, Part))
    return getattr(type(part), hook) is not getattr(first, hook)
