"""Counting training's arithmetic by PyTorch's formulas. A count is right, or it is None."""

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import conv_flop_count, flop_registry

from cl_replay.checkpoints.history import History
from cl_replay.models.network import Network
from cl_replay.replay.similarity.probe import evaluating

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
    """Each gradient costs what the forward pass did. PyTorch's formula forgets the groups."""
    *_, is_transposed, _, _, wanted = others
    return sum(wanted[:2]) * conv_flop_count(x.shape, weight.shape, gradient.shape, is_transposed)  # type: ignore[arg-type]


@contextmanager
def counting_flops(history: History, times: int = 1) -> Iterator[None]:
    """Adds what the block computes to `history.train_flops`."""
    if history.train_flops is None:
        yield
        return
    with _counter() as counter:
        yield
    history.add_flops(times * counter.total if counter.is_complete else None)


def can_be_counted(network: Network) -> bool:
    """Tries the counter before training, which it must never stop. A text's cost depends on its length."""
    with suppress(Exception), torch.random.fork_rng([]), evaluating(network), _counter() as counter:
        network(network.example())
        return counter.is_complete and not network.takes_tokens
    return False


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
