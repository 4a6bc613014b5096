"""What an objective, an update or a readout is given: a `View` between tasks, and a `Step` while training."""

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
"""In place of what an engine always fills in, so that a test can leave it out."""


class Batch(NamedTuple):
    """Raw samples, and for each one the right output, its task, whether it is from memory, and its columns."""

    x: Tensor
    y: Tensor
    task: Tensor
    replayed: Tensor
    columns: Tensors
    known: tuple[Tensor, Tensor, int] | None = None
    """Samples, their features and the samples' version, where a frozen backbone's have been computed in advance."""
    ids: Tensor | None = None
    """Each sample's number in the stream, by which `write` finds it in the memory."""

    @property
    def features(self) -> Tensor | None:
        """None if they are not known, or if `x` has been replaced or written to since."""
        if self.known is None:
            return None
        x, features, version = self.known
        return features if x is self.x and x._version == version else None

    def with_features(self, features: Tensor | None) -> "Batch":
        return self if features is None else self._replace(known=(self.x, features, self.x._version))

    def replace(self, **fields: Any) -> "Batch":
        return self._replace(**fields)

    def take(self, rows: Tensor) -> "Batch":
        return Batch(**_taken(self._asdict(), rows)).with_features(_taken(self.features, rows))


@dataclass
class Outputs:
    """A batch with the network's answers. It is the whole batch, also under DDP."""

    logits: Tensor
    """Of all heads. Those that a row may not use are `-inf`."""
    y: Tensor
    replayed: Tensor
    """Which rows come from memory. In a review, all do."""
    task: int
    """The task being learned."""
    choices: int
    """The most outputs that any row may use."""
    old_heads: Tensor | None = None
    """With `needs_old_heads`, once a task is learned: logits as rows x old heads x classes, padded with `-inf`."""
    columns: Tensors = field(default_factory=dict)
    """What `before_task` and `on_store` recorded for these rows. A row with no record has `-inf`."""
    inputs: Tensor = UNSET
    """The raw samples, after any augmentation."""
    features: Tensor = UNSET
    """What the heads were given."""
    tasks: Tensor = UNSET
    """Each row's task."""
    unmasked: Tensor = UNSET
    """`logits` with no output hidden."""
    teacher: "Outputs | None" = None
    """With `needs_teacher`, once a task is learned: the answers of the network as it was before this task."""
    equal_choices: bool = False
    """Whether it is known that every row has `choices` outputs."""
    step: "Step" = UNSET
    """In `loss`: the objective's state and generator, and the memory."""
    layers: Tensors = field(default_factory=dict)
    """What each of the parts' `needs_layers` put out."""
    ids: Tensor | None = None

    def take(self, rows: Tensor | slice) -> "Outputs":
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
    """Some samples and the network, between two stages. The network is in evaluation mode, with gradients off."""

    network: Any
    task: int
    learned: list[int]
    """The tasks that the network has been trained on."""
    state: Tensors
    """Whatever the part must remember. It is checkpointed, and kept on the device."""
    generator: torch.Generator
    batches: Callable[..., Iterator[Batch]]
    """The samples in order, not augmented. An argument gives the size of a batch."""
    outputs: Callable[[Batch], Outputs]
    module: Any
    """What the part's `build` gave."""
    size: int
    """The number of samples."""
    only: Callable[[str], "View"]
    """A view of the `new` task's samples, of the whole `memory`, or of those that are `held_out`."""
    log: Log
    write: Write
    device: torch.device | str = "cpu"
    """Where `collect` puts its rows."""

    def collect(self, measure: Callable[[Outputs], Tensor]) -> Tensor:
        """A row for each sample. `measure` gives the rows of one batch."""
        return torch.cat([measure(self.outputs(batch)).to(self.device) for batch in self.batches()])


@dataclass
class Step:
    """A training step. Rows that pass through `outputs`, `loss` or `gradient` count in `samples_trained`."""

    network: Any
    parameters: list[nn.Parameter]
    """Those that are trained."""
    task: int
    is_review: bool
    state: Tensors
    """Whatever the part must remember. It is checkpointed, and kept on the device."""
    generator: torch.Generator
    memory_size: int
    draw: Callable[[int], Batch]
    """This many different samples of the memory, or all of a smaller one, augmented as in training."""
    outputs: Callable[..., Outputs]
    """Of a batch. A second argument gives tensors to use in place of `parameters`."""
    loss: Callable[..., Tensor]
    """Likewise, by the run's objectives."""
    gradient: Callable[[Batch], list[Tensor]]
    """Of `loss`, for each of `parameters`. Their `grad` stays as it is."""
    replayable: int
    """How many samples of the memory belong to the tasks of this stage."""
    draw_replayable: Callable[[int], Batch]
    """As `draw`, from those."""
    again: Callable[..., Batch]
    """A second view of a batch's samples: newly augmented, or with `augmented=False` as they are stored."""
    kept: Callable[[Any], Batch]
    """The memory's samples of these numbers, below `memory_size`. With an online buffer, they are its slots."""
    stepped: Callable[[list[Tensor]], list[Tensor]]
    """What `parameters` would be after the optimizer's step with this gradient. Nothing moves."""
    module: Any
    """What the part's `build` gave."""
    log: Log
    write: Write
    batch: Batch = UNSET
    """The batch of this step."""
    lr: float = 0.0
