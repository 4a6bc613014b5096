"""From "Continual Learning Through Synaptic Intelligence"."""

from cl_replay.replay.objectives.base import QuadraticPenalty
from cl_replay.replay.parts.access import Step, Tensors, View
from cl_replay.replay.updates.base import Update
from cl_replay.settings.type_checks import NonNegative, Positive


class SI(QuadraticPenalty, Update):
    """Synaptic intelligence, which holds each parameter near its value at the end of the last task.

    A parameter is held more firmly the more its changes have lowered the loss during earlier tasks.

    Args:
        weight: The strength of the penalty, which is c in the paper. It needs tuning.
        damping: The paper's xi. A parameter's importance is divided by its squared change over the task plus this.
    """

    def __init__(self, weight: NonNegative = 0.1, damping: Positive = 0.1) -> None:
        super().__init__(weight)
        self.damping = damping

    def before_task(self, view: View) -> Tensors:
        for name, parameter in view.network.shared_parameters().items():
            view.state[f"anchor {name}"] = parameter.detach().clone()
        return {}

    def gradient(self, step: Step) -> None:
        for name, parameter in step.network.shared_parameters().items():
            step.state[f"previous {name}"] = previous = parameter.detach().clone()
            step.state.setdefault(f"anchor {name}", previous)

    def after_step(self, step: Step) -> None:
        for name, parameter in step.network.shared_parameters().items():
            fall = step.state.pop(f"previous {name}", parameter) - parameter
            if parameter.grad is not None:
                step.state[f"path {name}"] = fall * parameter.grad + step.state.get(f"path {name}", 0)

    def after_task(self, view: View) -> None:
        for name, parameter in view.network.named_parameters():
            if (path := view.state.pop(f"path {name}", None)) is not None:
                change = parameter - view.state[f"anchor {name}"]
                earlier = view.state.get(f"importance {name}", 0)
                view.state[f"importance {name}"] = earlier + path / (change.square() + self.damping)
