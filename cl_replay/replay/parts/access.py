"""What a part is given: a `Step` during training, and a `View` between stages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]
Log = Callable[[str, Tensor | float], None]
"""Sends a number to every logger, as `train/NAME`."""
Write = Callable[[str, "Batch | Outputs", Tensor], None]
"""Gives a batch's kept samples new values in a column that `on_store` recorded."""
UNSET: Any = None
"""The default of a field that a run always fills in, so that a test can leave it out."""


class Batch(NamedTuple):
    """Samples that have not been through the network yet.

    Args:
        x: The raw samples, before standardisation.
        y: The right output for each sample.
        task: Each sample's task.
        replayed: For each sample, whether it comes from the memory.
        columns: The values that parts have recorded for these samples, by name.
        known: Set by the run when a frozen backbone's features were computed in advance. It holds the samples,
            their features, and the samples' version counter, which shows whether they have been changed since.
        ids: Each sample's number in the stream, by which `write` finds it in the memory.
    """

    x: Tensor
    y: Tensor
    task: Tensor
    replayed: Tensor
    columns: Tensors
    known: tuple[Tensor, Tensor, int] | None = None
    ids: Tensor | None = None

    @property
    def features(self) -> Tensor | None:
        """The features computed in advance, or None if there are none or `x` has changed since."""
        if self.known is None:
            return None
        x, features, version = self.known
        return features if x is self.x and x._version == version else None

    def with_features(self, features: Tensor | None) -> "Batch":
        return self if features is None else self._replace(known=(self.x, features, self.x._version))

    def replace(self, **fields: Any) -> "Batch":
        """Returns a copy of the batch with some fields replaced.

        Args:
            **fields: The new values by name, such as `x=noisy`.
        """
        return self._replace(**fields)

    def take(self, rows: Tensor) -> "Batch":
        """Returns a batch of some of the rows.

        Args:
            rows: Their numbers, or a bool mask.
        """
        return Batch(**_taken(self._asdict(), rows)).with_features(_taken(self.features, rows))


@dataclass
class Outputs:
    """A batch together with the network's outputs for it. Under DDP it is the whole batch, not one process's share.

    Args:
        logits: The logits of all outputs, with `-inf` where a row may not use an output.
        y: The right output for each row.
        replayed: For each row, whether it comes from the memory. In a review, all rows do.
        task: The task that is being learned.
        choices: The largest number of outputs that any row may use.
        old_heads: If the objective sets `needs_old_heads`, the old heads' logits with the shape (rows, heads,
            classes), padded with `-inf`. It is None during the first task.
        columns: What `before_task` and `on_store` recorded for these rows, by name. A row with no record has
            `-inf`, or 0 in a column of integers.
        inputs: The raw samples, after any augmentation.
        features: The backbone's output, which the heads were given.
        tasks: Each row's task.
        unmasked: The logits with no output hidden.
        teacher: If the objective sets `needs_teacher`, the outputs of a frozen copy of the network from before this
            task. It is None during the first task.
        equal_choices: Whether every row is known to have exactly `choices` outputs.
        step: The current step, when the batch is given to an objective.
        layers: The outputs of the layers that parts have named in `needs_layers`.
        ids: Each sample's number in the stream.
    """

    logits: Tensor
    y: Tensor
    replayed: Tensor
    task: int
    choices: int
    old_heads: Tensor | None = None
    columns: Tensors = field(default_factory=dict)
    inputs: Tensor = UNSET
    features: Tensor = UNSET
    tasks: Tensor = UNSET
    unmasked: Tensor = UNSET
    teacher: "Outputs | None" = None
    equal_choices: bool = False
    step: "Step" = UNSET
    layers: Tensors = field(default_factory=dict)
    ids: Tensor | None = None

    def take(self, rows: Tensor | slice) -> "Outputs":
        """Returns the outputs of some of the rows.

        Args:
            rows: Their numbers, a bool mask or a slice.
        """
        return Outputs(**_taken(vars(self), rows))


def _taken(value: Any, rows: Any) -> Any:
    """These rows of each tensor in `value`."""
    if isinstance(value, dict):
        return {name: _taken(each, rows) for name, each in value.items()}
    if isinstance(value, Tensor):
        return value[rows.to(value.device) if isinstance(rows, Tensor) else rows]
    return value.take(rows) if isinstance(value, Outputs) else value


@dataclass
class View:
    """Some samples and the network, as a part's hooks see them between stages.

    The samples are not augmented. The network is in evaluation mode, with gradients off.

    Args:
        network: The run's network.
        task: The current task.
        learned: The tasks that the network has been trained on.
        state: A dict for the tensors that the part must remember. The run saves it, and keeps it on the device.
        generator: The generator to use for random choices.
        batches: A function that yields the samples in order, as `Batch` objects. It takes an optional batch size.
        outputs: A function that runs the network on a batch, and returns its `Outputs`.
        module: The module that the part's `build` returned.
        size: The number of samples.
        only: A function that returns another view: of the `"new"` task, of the whole `"memory"`, or of the samples
            that are `"held_out"`.
        log: `log(name, value)` sends a number to every logger, as `train/NAME`.
        write: `write(name, batch, values)` changes the batch's rows in a column that `on_store` recorded.
        device: The device on which `collect` returns its result.
    """

    network: Any
    task: int
    learned: list[int]
    state: Tensors
    generator: torch.Generator
    batches: Callable[..., Iterator[Batch]]
    outputs: Callable[[Batch], Outputs]
    module: Any
    size: int
    only: Callable[[str], "View"]
    log: Log
    write: Write
    device: torch.device | str = "cpu"

    def collect(self, measure: Callable[[Outputs], Tensor]) -> Tensor:
        """Computes a value for every sample of the view, and returns them all in one tensor.

        Args:
            measure: A function from a batch's `Outputs` to a tensor with a row for each of its samples.
        """
        return torch.cat([measure(self.outputs(batch)).to(self.device) for batch in self.batches()])


@dataclass
class Step:
    """What a part can see and do during a training step.

    Rows that pass through `outputs`, `loss` or `gradient` with gradients on count in `samples_trained`.

    Args:
        network: The run's network.
        parameters: The parameters that are being trained.
        task: The task that is being learned.
        is_review: Whether the stage is a review.
        state: A dict for the tensors that the part must remember. The run saves it, and keeps it on the device.
        generator: The generator to use for random choices.
        memory_size: The number of samples in the memory.
        draw: `draw(count)` returns an augmented batch of different samples from the memory, or all of a smaller
            memory.
        outputs: `outputs(batch)` runs the network. A second argument gives tensors to use in place of `parameters`.
        loss: `loss(batch)` is the batch's loss under the run's objectives. It takes the same second argument.
        gradient: `gradient(batch)` returns the gradient of that loss for each of `parameters`, and leaves their
            `grad` unchanged.
        replayable: The number of samples in the memory that belong to this stage's tasks.
        draw_replayable: Like `draw`, but it draws only from those samples.
        again: `again(batch)` returns the same samples augmented afresh, or with `augmented=False` as they are
            stored.
        kept: `kept(numbers)` returns the memory's samples with these numbers, which are below `memory_size`. With
            an online buffer, the numbers are its slots.
        stepped: `stepped(gradient)` returns what `parameters` would be after an optimizer step with this gradient,
            without taking the step.
        module: The module that the part's `build` returned.
        log: `log(name, value)` sends a number to every logger, as `train/NAME`.
        write: `write(name, batch, values)` changes the batch's rows in a column that `on_store` recorded.
        batch: The batch of this step.
        lr: The current learning rate.
    """

    network: Any
    parameters: list[nn.Parameter]
    task: int
    is_review: bool
    state: Tensors
    generator: torch.Generator
    memory_size: int
    draw: Callable[[int], Batch]
    outputs: Callable[..., Outputs]
    loss: Callable[..., Tensor]
    gradient: Callable[[Batch], list[Tensor]]
    replayable: int
    draw_replayable: Callable[[int], Batch]
    again: Callable[..., Batch]
    kept: Callable[[Any], Batch]
    stepped: Callable[[list[Tensor]], list[Tensor]]
    module: Any
    log: Log
    write: Write
    batch: Batch = UNSET
    lr: float = 0.0
