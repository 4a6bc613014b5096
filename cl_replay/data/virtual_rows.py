"""Tensors whose rows are made when they are asked for."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import Tensor

from cl_replay.data import storage
from cl_replay.errors import require

FORM = {
    *("shape", "dtype", "device", "ndim", "nbytes", "is_cpu", "is_cuda", "requires_grad"),
    *("size", "dim", "numel", "element_size", "is_floating_point", "__len__"),
}
"""A tensor's attributes that need none of its values."""


class VirtualRows(Tensor):
    """Read-only. Indexing by rows makes only those rows. Any other operation is given a plain tensor of all."""

    WHY_READ_ONLY: str

    def _form(self) -> Tensor:
        """A plain tensor of the same shape, dtype and device, with any values."""
        raise NotImplementedError

    def _rows(self, index: Any) -> Tensor:
        """For an index of the first axis."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Tensor:
        first, *rest = index if isinstance(index, tuple) and index else [index]
        is_by_rows = isinstance(first, int | slice) if rest else getattr(first, "ndim", 0) < 2
        if not is_by_rows or isinstance(first, bool):
            return self[:][index]
        x = self._rows(first)
        return x[(*[slice(None)] * (x.ndim - self.ndim + 1), *rest)]

    def __iter__(self) -> Iterator[Tensor]:
        return (row for chunk in storage.chunks(self) for row in chunk)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # It cannot change.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__, kwargs or {}
        if name in FORM and args:
            own, *rest = args
            return func(own._form(), *rest, **kwargs)
        is_in_place = name.endswith("_") and not name.endswith("__")
        writes = is_in_place or name in ("__setitem__", "__set__", "__iand__", "__ior__", "__ixor__")
        require(
            not isinstance(args[0] if args and (writes or kwargs.get("inplace")) else kwargs.get("out"), cls),
            f"{cls.WHY_READ_ONLY}, so these cannot be changed: change a clone()",
        )
        return func(*_plain(args), **{key: _plain(value) for key, value in kwargs.items()})

    @classmethod
    def __torch_dispatch__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For the few functions that do not ask `__torch_function__`, such as `torch.tensor`."""
        return cls.__torch_function__(func.overloadpacket, types, args, kwargs)  # type: ignore[attr-defined]


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value[:] if isinstance(value, VirtualRows) else value
