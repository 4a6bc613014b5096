"""Counting training's arithmetic by the formulas of PyTorch's `FlopCounterMode`."""

from collections.abc import Hashable
from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


class FlopCounter(TorchDispatchMode):
    """PyTorch's own counter also hooks every module, which fails where a part takes gradients of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    def __enter__(self) -> Self:
        # torch 2.9 never again compiles a function that it first meets under a dispatch mode.
        self._eager = torch.compiler.set_stance("force_eager")
        self._eager.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._eager.__exit__(*error)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if formula := flop_registry.get(operator.overloadpacket):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        return result


class StepFlops:
    """An epoch's steps. Counting would slow a small network several times, so it counts the first of each kind."""

    def __init__(self) -> None:
        self.total = 0
        self._by_kind: dict[Hashable, int] = {}
        self._counting: tuple[Hashable, FlopCounter] | None = None

    def begin(self, kind: Hashable) -> None:
        if kind in self._by_kind:
            self.total += self._by_kind[kind]
        else:
            self._counting = kind, FlopCounter().__enter__()

    def end(self) -> None:
        if self._counting is not None:
            (kind, counter), self._counting = self._counting, None
            counter.__exit__(None, None, None)
            self._by_kind[kind] = counter.total
            self.total += counter.total
