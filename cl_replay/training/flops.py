"""Counts the floating-point operations of training. Where a count could be wrong, it is None instead."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import conv_flop_count, flop_registry

from cl_replay.checkpoints.history import History
from cl_replay.models.network import Network
from cl_replay.replay.similarity.probe import evaluating
from cl_replay.training.trainer.processes import Processes, gather

MULTIPLIES = re.compile(r"attention|rnn|lstm|gru|transformer|convolution|[._](tri)?linear|matmul|addbmm|_mm$")
"""Matches the kernels that multiply matrices. If PyTorch has no formula for one of them, we cannot count it."""


class FlopCounter(TorchDispatchMode):
    """Adds up the FLOPs of the operators that run inside it, by PyTorch's formulas.

    PyTorch's own counter also puts hooks on every module, which fail when a part computes its own gradients.
    """

    supports_higher_order_operators = True
    total = 0
    is_complete = True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if (formula := _formula_for(operator)) is None:
            self.is_complete = False
        else:
            self.total += formula(*args, **kwargs or {}, out_val=result)
        return result


@cache
def _formula_for(operator: Any) -> Callable[..., int] | None:
    # The CPU's attention kernels take the same arguments as those that have a formula.
    name = str(getattr(operator, "overloadpacket", "a branch or a loop")).replace("_for_cpu", "")
    formulas = {str(each): formula for each, formula in flop_registry.items()}
    formulas["aten.convolution_backward"] = _convolution_backward
    is_cheap = name.startswith(("aten.", "prim", "profiler.", "c10d.")) and not MULTIPLIES.search(name)
    return formulas.get(name, (lambda *args, **kwargs: 0) if is_cheap else None)


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *others: Any, out_val: Any) -> int:
    """Each gradient costs as much as the forward pass. PyTorch's own formula ignores a convolution's groups."""
    *_, is_transposed, _, _, wanted = others
    return sum(wanted[:2]) * conv_flop_count(x.shape, weight.shape, gradient.shape, is_transposed)  # type: ignore[arg-type]


@dataclass
class FlopMeter:
    """Keeps `history.train_flops` up to date, and sets it to None once something cannot be counted.

    Counting every step would make a small network several times slower. So steps are grouped into kinds, such as by
    the shape of their batch, and all steps of one kind are assumed to cost the same.
    """

    history: History
    costs: dict[Hashable, int] = field(default_factory=dict)
    """The FLOPs of one step of each kind, in this stage."""
    steps: Counter[Hashable] = field(default_factory=Counter)
    """How many steps of each kind this epoch has had."""

    @contextmanager
    def counting(self, times: int = 1) -> Iterator[FlopCounter]:
        counter = FlopCounter()
        if self.history.train_flops is None:
            yield counter
            return
        # torch 2.9 never again compiles a function that it first meets under a dispatch mode.
        with torch.compiler.set_stance("force_eager"), counter:
            yield counter
        self._add(times * counter.total if counter.is_complete else None)

    @contextmanager
    def measuring_step(self, kind: Hashable) -> Iterator[None]:
        with self.counting(times=0) as counter:
            yield
        if self.costs.setdefault(kind, counter.total) != counter.total:
            self._add(None)

    def end_epoch(self, processes: Processes) -> None:
        flops = sum(self.costs[kind] * count for kind, count in self.steps.items())
        for share in gather(processes, None if self.history.train_flops is None else flops):
            self._add(share)
        self.steps.clear()

    def try_on(self, network: Network) -> None:
        """Tries the counter before training, and gives up counting if it fails, so that it never stops a run.

        It also gives up for texts, whose cost depends on their length.
        """
        try:
            with torch.random.fork_rng([]), evaluating(network), self.counting(times=0):
                network(network.example())
        except Exception:
            self._add(None)
        if network.takes_tokens:
            self._add(None)

    def _add(self, flops: int | None) -> None:
        before = self.history.train_flops
        self.history.train_flops = None if before is None or flops is None else before + flops
