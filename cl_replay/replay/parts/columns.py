"""Values that a method records for each sample."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from cl_replay.common.devices import send
from cl_replay.errors import require
from cl_replay.replay.parts.access import Batch, Tensors

TASK_STRIDE = 2**32
"""A sample's key is its task times this, plus its position in that task's training set."""
_LAST_KEY = torch.tensor([torch.iinfo(torch.long).max])


def sample_keys(positions: dict[int, Tensor]) -> Tensor:
    """Returns the keys of the samples at these positions of each task. Extending a run changes no key."""
    return torch.cat([_LAST_KEY[:0], *(task * TASK_STRIDE + each for task, each in positions.items())])


class Columns:
    """A table with a row for each sample, sorted by the samples' keys.

    An extra last row is blank. Looking up a sample that has no row gives that one.
    """

    def __init__(self, saved: Iterable[dict[str, Any]] = ()) -> None:
        self.keys, self.values = _LAST_KEY, Tensors()
        for part in saved:
            self.add(**part)

    @property
    def nbytes(self) -> int:
        return sum(rows[:-1].nbytes for rows in self.values.values())

    def lookup(self, keys: Tensor, device: torch.device) -> Tensors:
        self.values = {name: rows.to(device) for name, rows in self.values.items()}
        return self._rows(self._places(keys))

    def add(self, keys: Tensor, values: Tensors) -> None:
        if values:
            self.values = _stacked(self.values, len(self.keys), values, len(keys))
            self.keys, order = torch.cat([self.keys, keys]).sort()
            self.values = self._rows(order)

    def keep(self, keys: Tensor) -> None:
        """Drops the rows of all other samples."""
        if self.values:
            stays = torch.isin(self.keys, torch.cat([keys, _LAST_KEY])).nonzero().flatten()
            self.keys, self.values = self.keys[stays], self._rows(stays)

    def write(self, name: str, keys: Tensor, values: Tensor) -> None:
        """Overwrites these samples' rows in one column. Samples that have no row are skipped."""
        require(name in self.values, f"write: no on_store has recorded a column {name!r} yet")
        column, places = self.values[name], self._places(keys)
        shape = (len(keys), *column.shape[1:])
        require(values.shape == shape, f"write: {name!r} needs values of shape {shape}, not {tuple(values.shape)}")
        has_row = places >= 0
        column[places[has_row]] = values.detach()[has_row].to(column)

    def saved(self) -> list[dict[str, Any]]:
        return [{"keys": self.keys[:-1], "values": {name: rows[:-1] for name, rows in self.values.items()}}]

    def _places(self, keys: Tensor) -> Tensor:
        places = torch.searchsorted(self.keys, keys)
        return places.where(self.keys[places] == keys, -1)

    def _rows(self, places: Tensor) -> Tensors:
        return {name: rows[send(places, rows.device)] for name, rows in self.values.items()}


def joined(first: Batch, second: Batch) -> Batch:
    """Concatenates two batches."""
    x, y, task, replayed = map(torch.cat, zip(first[:4], second[:4], strict=True))
    columns = _stacked(first.columns, first.y.shape[0], second.columns, second.y.shape[0])
    whole = Batch(x, y, task, replayed, columns, ids=_both(first.ids, second.ids))
    return whole.with_features(_both(first.features, second.features))


def completed(batch: Batch, who: str) -> Batch:
    """Checks a batch from `change_batch`, and pads its columns with blanks for any rows that were appended."""
    require(isinstance(batch, Batch), f"{who}.change_batch must return a Batch")
    rows = len(batch.y)
    require(
        all(len(each) == rows for each in batch[:4]),
        f"{who}.change_batch must give x, y, task and replayed the same number of rows",
    )
    short = {name: x for name, x in batch.columns.items() if isinstance(x, Tensor) and x.ndim and len(x) < rows}
    if short:
        before = len(next(iter(short.values())))
        batch = batch.replace(columns=batch.columns | _stacked(short, before, {}, rows - before))
    return batch if batch.ids is None or len(batch.ids) == rows else batch.replace(ids=None)


def _both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return None if first is None or second is None else torch.cat([first, second])


def _stacked(top: Tensors, top_rows: int, bottom: Tensors, bottom_rows: int) -> Tensors:
    """Puts one table below another. A column that one of them lacks is filled with `-inf`, or 0 for integers."""
    table = {}
    for name, like in {**top, **bottom}.items():
        blank = -torch.inf if like.is_floating_point() else 0
        upper, lower = (
            half[name] if name in half else like.new_full((rows, *like.shape[1:]), blank)
            for half, rows in ((top, top_rows), (bottom, bottom_rows))
        )
        require(upper.shape[1:] == lower.shape[1:], f"the rows of the column {name!r} have changed their shape")
        table[name] = torch.cat([upper, lower.to(upper.device)])
    return table
