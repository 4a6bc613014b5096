"""From "Continual Learning Through Synaptic Intelligence"."""

import math

import torch

from cl_replay.errors import require
from cl_replay.replay.access import Step, Tensors, View
from cl_replay.replay.objectives.base import QuadraticPenalty
from cl_replay.replay.updates.base import Update


class SI(QuadraticPenalty, Update):
    """Holds each parameter to its value at the last task's end, by how much its moves have lowered the loss.

    Args:
        weight: Of the penalty: the paper's c.
        damping: Added to a parameter's squared change over a task, by which its share is divided: the paper's xi.
    """

    def __init__(self, weight: float = 0.1, damping: float = 0.1) -> None:
        super().__init__(weight)
        require(0 < damping < math.inf, f"objective.damping must be a number above 0, not {damping}")
        self.damping = damping

    def before_task(self, view: View) -> Tensors:
        for name, parameter in view.network.shared_parameters().items():
            view.state[f"anchor {name}"] = parameter.detach().clone()
        return {}

    def gradient(self, step: Step) -> None:
        if parameters := step.network.shared_parameters():
            with torch.no_grad():
                copies = torch._foreach_mul(list(parameters.values()), 1)
            for name, copy in zip(parameters, copies, strict=True):
                step.state[f"previous {name}"] = copy
                step.state.setdefault(f"anchor {name}", copy)

    def after_step(self, step: Step) -> None:
        parameters, state = step.network.shared_parameters(), step.state
        previous = {name: state.pop(f"previous {name}", own) for name, own in parameters.items()}
        if gradients := {name: own.grad for name, own in parameters.items() if own.grad is not None}:
            falls = torch._foreach_sub(
                [previous[name] for name in gradients], [parameters[name] for name in gradients]
            )
            torch._foreach_mul_(falls, list(gradients.values()))
            paths = [state.get(f"path {name}") for name in gradients]
            torch._foreach_add_(
                falls, [torch.zeros_like(x) if path is None else path for x, path in zip(falls, paths, strict=True)]
            )
            state.update({f"path {name}": path for name, path in zip(gradients, falls, strict=True)})

    def after_task(self, view: View) -> None:
        for name, parameter in view.network.named_parameters():
            if (path := view.state.pop(f"path {name}", None)) is not None:
                change = parameter - view.state[f"anchor {name}"]
                earlier = view.state.get(f"importance {name}", torch.zeros_like(path))
                view.state[f"importance {name}"] = earlier + path / (change.square() + self.damping)
