"""Counting training's arithmetic by PyTorch's formulas. A count is right, or it is None."""

import re
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import conv_flop_count, flop_registry

from cl_replay.checkpoints.history import History

# The CPU's attention kernels take the same arguments as those that have a formula.
FORMULAS = {str(operator): formula for operator, formula in flop_registry.items()}
MULTIPLIES = re.compile(r"attention|rnn|lstm|gru|transformer|convolution|[._](tri)?linear|matmul|addbmm|_mm$")
"""A kernel with such a name and no formula does arithmetic that we cannot count."""


class FlopCounter(TorchDispatchMode):
    """PyTorch's own counter also hooks every module, which fails where a part takes gradients of its own."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.total, self.is_complete = 0, True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        name = str(getattr(operator, "overloadpacket", "a branch or a loop")).replace("_for_cpu", "")
        if name == "aten.convolution_backward":
            # Each gradient costs what the forward pass did. PyTorch's formula forgets the groups.
            gradient, x, weight, *_, is_transposed, _, _, wanted = args
            self.total += sum(wanted[:2]) * conv_flop_count(x.shape, weight.shape, gradient.shape, is_transposed)
        elif name in FORMULAS:
            self.total += FORMULAS[name](*args, **kwargs or {}, out_val=result)
        elif MULTIPLIES.search(name) or not name.startswith(("aten.", "prim", "profiler.", "c10d.")):
            self.is_complete = False
        return result


@contextmanager
def counting_flops(history: History, times: int = 1) -> Iterator[None]:
    """Adds what the block computes to `history.train_flops`."""
    if history.train_flops is None:
        yield
        return
    with _counter() as counter:
        yield
    history.add_flops(times * counter.total if counter.is_complete else None)


class StepFlops:
    """Counting would slow a small network several times, so steps of one kind are taken to cost the same."""

    def __init__(self) -> None:
        self.by_kind: dict[Hashable, int] = {}
        self.is_reliable = True
        """False once a step had an unknown kernel, or cost more or less than another of its kind."""
        self.counting: tuple[Hashable, FlopCounter] | None = None
        self._open = ExitStack()

    def begin(self, kind: Hashable) -> None:
        self.counting = kind, self._open.enter_context(_counter())

    def end(self) -> None:
        self._open.close()
        if self.counting:
            (kind, counter), self.counting = self.counting, None
            self.is_reliable &= (
                self.by_kind.setdefault(kind, counter.total) == counter.total and counter.is_complete
            )


@contextmanager
def _counter() -> Iterator[FlopCounter]:
    # torch 2.9 never again compiles a function that it first meets under a dispatch mode.
    with torch.compiler.set_stance("force_eager"), FlopCounter() as counter:
        yield counter
