"""CLS-ER, from "Learning Fast, Learning Slow"."""

from typing import Annotated

import torch
from torch import Tensor

from cl_replay.errors import require
from cl_replay.replay.objectives.base import Penalty, mean_where
from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import Batch, Outputs, Step, Tensors
from cl_replay.replay.updates.base import Update, move_towards
from cl_replay.settings.type_checks import NonNegative, Range


class CLSER(Penalty, Update):
    """CLS-ER, which keeps a plastic and a stable moving average of the weights, and distils from them.

    Each replayed row is pulled towards the logits of whichever average gives its true class the higher probability.
    The stable average is the one that is evaluated.

    Args:
        weight: The weight of the mean squared distance from those logits.
        decays: For the plastic and the stable average, the largest fraction of itself that it keeps in an update.
        rates: For each of the two averages, the probability that it is updated after a step.
    """

    needs_replay = True

    def __init__(
        self,
        weight: NonNegative = 2.0,
        decays: Annotated[tuple[float, float], Range(at_least=0, below=1)] = (0.99, 0.99),
        rates: Annotated[tuple[float, float], Range(above=0, at_most=1)] = (1.0, 0.9),
    ) -> None:
        self.weight, self.decays, self.rates = weight, decays, rates

    def penalty(self, batch: Outputs) -> Tensor:
        step, again = batch.step, Batch(batch.inputs, batch.y, batch.tasks, batch.replayed, {})
        with torch.no_grad():
            plastic, stable = (step.outputs(again, average).logits for average in _averages(step))
            chances = [logits.softmax(1).gather(1, batch.y[:, None]) for logits in (plastic, stable)]
            target = torch.where(chances[1] > chances[0], stable, plastic)
        counts = batch.replayed[:, None] & target.isfinite()
        return self.weight * mean_where(torch.where(counts, batch.logits - target, 0).square(), counts)

    def after_step(self, step: Step) -> None:
        steps = step.state["steps"] = step.state.get("steps", torch.zeros((), device=step.batch.y.device)) + 1
        draws = torch.rand(2, generator=step.generator).tolist()
        for average, decay, rate, draw in zip(_averages(step), self.decays, self.rates, draws, strict=True):
            if draw < rate:
                move_towards(average, step.parameters, (1 / (steps + 1)).clamp_min(1 - decay))

    def evaluation_weights(self, state: Tensors) -> Tensors:
        return {name.removeprefix("stable "): x for name, x in state.items() if name.startswith("stable ")}

    def check_with(self, others: Combination) -> None:
        count = sum(isinstance(part, CLSER) for part in others.parts)
        require(count == 1, "each CLSER evaluates other weights, and only one set can be measured: keep one")


def _averages(step: Step) -> list[list[Tensor]]:
    """Returns the plastic and the stable average. Both start as copies of the network's parameters."""
    names, state = {parameter: name for name, parameter in step.network.named_parameters()}, step.state
    for parameter in step.parameters:
        if f"stable {names[parameter]}" not in state:
            state |= {f"{kind} {names[parameter]}": parameter.detach().clone() for kind in ("plastic", "stable")}
    return [[state[f"{kind} {names[each]}"] for each in step.parameters] for kind in ("plastic", "stable")]
