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
    needs_replay = False
    """Whether it differs from cross-entropy only in how it sets replayed rows apart."""
    needs_old_heads = False
    """Whether it reads `Outputs.old_heads`."""
    needs_teacher = False
    """Whether it reads `Outputs.teacher`, which costs a forward pass of a frozen copy in each step."""
    has_cross_entropy = False
    """Whether its loss is a form of cross-entropy, so that adding another would count that twice."""

    @abstractmethod
    def loss(self, batch: Outputs) -> Tensor: ...


class CrossEntropy(Objective):
    """Every row counts the same."""

    has_cross_entropy = True

    def loss(self, batch: Outputs) -> Tensor:
        return cross_entropy(batch.logits, batch.y)


class Penalty(Objective):
    """A term that is added to the other objectives' loss, or to cross-entropy if all are penalties."""

    @abstractmethod
    def penalty(self, batch: Outputs) -> Tensor | float: ...

    def loss(self, batch: Outputs) -> Tensor:
        return cross_entropy(batch.logits, batch.y) + self.penalty(batch)


class QuadraticPenalty(Penalty):
    """`weight` times the sum of the state's `importance NAME` times the squared distance from its `anchor NAME`."""

    def __init__(self, weight: NonNegative) -> None:
        self.weight = weight

    def penalty(self, batch: Outputs) -> Tensor | float:
        penalty = self.penalty_of(batch.step.network.shared_parameters(), batch.step.state)
        batch.step.log(f"{type(self).__name__.lower()}_penalty", penalty)
        return penalty

    def penalty_of(self, parameters: Tensors, state: Tensors) -> Tensor | float:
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
    """0 if none is chosen. Indexing with the mask would wait for the device."""
    return (values * chosen).sum() / chosen.sum().clamp_min(1)
