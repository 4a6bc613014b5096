"""Values that a method records for each sample."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from cl_replay.errors import require
from cl_replay.replay.access import Batch, Tensors


@dataclass
class Columns:
    tasks: dict[int, tuple[Tensor, Tensors]] = field(default_factory=dict)
    """For each task: positions in its training set, and each column's rows for them."""

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for _, columns in self.tasks.values() for rows in columns.values())

    def add(self, positions: dict[int, Tensor], columns: Tensors) -> None:
        """Each column has a row for each of `positions`, task after task."""
        for name, rows in columns.items():
            known = self._templates().get(name, rows)
            require(
                known.shape[1:] == rows.shape[1:],
                f"the column {name!r} had rows of shape {tuple(known.shape[1:])}, and now {tuple(rows.shape[1:])}",
            )
        start = 0
        for task, own in positions.items():
            if columns:
                self.tasks[task] = own, {name: rows[start : start + len(own)] for name, rows in columns.items()}
            start += len(own)

    def keep(self, kept: list[Tensor]) -> None:
        """Drop the rows of samples that have left the memory."""
        self.tasks = {task: (kept[task], self._rows(task, kept[task])) for task in self.tasks}

    def table(self, positions: dict[int, Tensor]) -> Tensors:
        """A row for each of `positions`. Where none was recorded it is `-inf`, or 0 among whole numbers."""
        found = {task: self._rows(task, own) for task, own in positions.items() if task in self.tasks}
        table = {}
        for name, template in self._templates().items():
            parts = []
            for task, own in positions.items():
                rows = found.get(task, {}).get(name)
                parts.append(blank_rows(template, len(own)) if rows is None else rows)
            table[name] = torch.cat(parts)
        return table

    def _templates(self) -> Tensors:
        return {name: rows for _, columns in self.tasks.values() for name, rows in columns.items()}

    def _rows(self, task: int, positions: Tensor) -> Tensors:
        known, columns = self.tasks[task]
        if positions is known:
            return columns
        ordered, order = known.sort()
        is_known = torch.isin(positions, known)
        places = order[torch.searchsorted(ordered, positions[is_known])]
        table = {name: blank_rows(rows, len(positions)) for name, rows in columns.items()}
        for name, rows in columns.items():
            table[name][is_known] = rows[places]
        return table


def blank_rows(column: Tensor, count: int) -> Tensor:
    return column.new_full((count, *column.shape[1:]), -torch.inf if column.is_floating_point() else 0)


def overwrite(column: Tensor, own_ids: Tensor, ids: Tensor, values: Tensor) -> None:
    """`column` has a row for each of `own_ids`, and `values` for each of `ids`."""
    places, found = (own_ids[: len(column), None] == ids).nonzero().T
    column[places.to(column.device)] = values[found.to(values.device)].to(column)


def joined(first: Batch, second: Batch) -> Batch:
    columns = {}
    for name, like in {**first.columns, **second.columns}.items():
        parts = [
            each.columns[name] if name in each.columns else blank_rows(like, len(each.y))
            for each in (first, second)
        ]
        columns[name] = torch.cat(parts)
    x, y, task, replayed = (torch.cat(pair) for pair in zip(first[:4], second[:4], strict=True))
    features = (
        None if first.features is None or second.features is None else torch.cat([first.features, second.features])
    )
    ids = None if first.ids is None or second.ids is None else torch.cat([first.ids, second.ids])
    return Batch(x, y, task, replayed, columns, ids=ids).with_features(features)
