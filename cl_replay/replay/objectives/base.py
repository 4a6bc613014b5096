"""The two kinds of objective: a whole loss, and a penalty that is added to one."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cl_replay.errors import require
from cl_replay.replay.part import Combination, Part
from cl_replay.replay.parts.access import Outputs, Tensors, View
from cl_replay.settings.type_checks import NonNegative


class Objective(Part):
    """The base class of objectives that define the whole loss. Define `loss`.

    Example:
        ```python
        from torch.nn.functional import cross_entropy

        from cl_replay.replay import Objective


        class ReplayCountsTwice(Objective):
            def loss(self, batch):
                losses = cross_entropy(batch.logits, batch.y, reduction="none")
                return (losses * (1 + batch.replayed)).mean()
        ```
    """

    needs_replay = False
    """Set this if the objective is pointless without replayed rows. A strategy with no replay is then refused."""
    needs_old_heads = False
    """Set this to get `Outputs.old_heads`."""
    needs_teacher = False
    """Set this to get `Outputs.teacher`. It costs a forward pass of a frozen copy of the network in each step."""
    has_cross_entropy = False
    """Set this if the loss includes a cross-entropy. A list with two such objectives is then refused."""

    @abstractmethod
    def loss(self, batch: Outputs) -> Tensor:
        """Returns the loss of a batch, as one number.

        Args:
            batch: The samples, with the network's outputs for them.
        """


class CrossEntropy(Objective):
    """The mean cross-entropy over the batch, in which new and replayed rows count the same."""

    has_cross_entropy = True

    def loss(self, batch: Outputs) -> Tensor:
        return cross_entropy(batch.logits, batch.y)


class Penalty(Objective):
    """The base class of terms that are added to the loss. Define `penalty`.

    If a run has only penalties, they are added to cross-entropy.

    Example:
        ```python
        from cl_replay.replay import Penalty


        class SmallFeatures(Penalty):
            def penalty(self, batch):
                return 0.01 * batch.features.square().mean()
        ```
    """

    @abstractmethod
    def penalty(self, batch: Outputs) -> Tensor | float:
        """Returns the term to add to a batch's loss, as one number.

        Args:
            batch: The samples, with the network's outputs for them.
        """

    def loss(self, batch: Outputs) -> Tensor:
        return cross_entropy(batch.logits, batch.y) + self.penalty(batch)


class QuadraticPenalty(Penalty):
    """The base class of `EWC` and `SI`, which pull each parameter towards an earlier value.

    The penalty is `weight * sum(importance * (parameter - anchor) ** 2)`. A subclass keeps those two tensors in its
    state, under the keys `importance NAME` and `anchor NAME`.
    """

    def __init__(self, weight: NonNegative) -> None:
        self.weight = weight

    def penalty(self, batch: Outputs) -> Tensor | float:
        penalty = self.penalty_of(batch.step.network.shared_parameters(), batch.step.state)
        batch.step.log(f"{type(self).__name__.lower()}_penalty", penalty)
        return penalty

    def penalty_of(self, parameters: Tensors, state: Tensors) -> Tensor | float:
        """Returns the penalty, for use in your own training loop. It is 0 while `state` is empty.

        Args:
            parameters: The model's parameters, by name.
            state: The importances and anchors, as `EWC.consolidate` writes them.
        """
        total: Tensor | float = 0.0
        if names := [name for name in parameters if f"importance {name}" in state]:
            gaps = torch._foreach_sub(
                [parameters[name] for name in names], [state[f"anchor {name}"] for name in names]
            )
            terms = torch._foreach_mul([state[f"importance {name}"] for name in names], torch._foreach_pow(gaps, 2))
            total = torch.stack([term.sum() for term in terms]).sum()
        return self.weight * total

    def check_with(self, others: Combination) -> None:
        others.require_learning_in_turn(self)


def require_new_classes(part: Part, scenario: str) -> None:
    require(
        scenario == "class",
        f"{type(part).__name__} sets old classes against new ones, which never compete in the {scenario} scenario: "
        "set data.scenario to class",
    )


def labels_of(view: View) -> Tensor:
    return torch.cat([batch.y for batch in view.batches()])


def mean_where(values: Tensor, chosen: Tensor) -> Tensor:
    """Returns the mean of the chosen values, or 0 if there are none. Unlike indexing, it never waits for a GPU."""
    return (values * chosen).sum() / chosen.sum().clamp_min(1)
