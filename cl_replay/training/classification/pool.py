"""Some of a stream's training samples, from which batches are cut."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cl_replay.data.task_stream import TaskStream
from cl_replay.devices import send
from cl_replay.replay.access import Batch, Tensors


class Pool:
    """Its rows count through `positions`, task after task. Those of `new_task` are not replayed ones."""

    def __init__(
        self,
        stream: TaskStream,
        positions: dict[int, Tensor],
        new_task: int | None,
        columns: Tensors,
        device: torch.device,
    ) -> None:
        self.stream, self.new_task, self.device = stream, new_task, device
        self.positions = positions
        rows = [stream.rows(task, own) for task, own in positions.items()]
        self.rows = torch.cat(rows) if rows else torch.empty(0, dtype=torch.long)
        self.columns = {name: values.to(device) for name, values in columns.items()}

    def batches(self, batches: list[Tensor], rng: torch.Generator | None = None) -> Iterator[Batch]:
        """For each tensor of row numbers. With `rng`, they get the stream's augmentation."""
        return self.cut(torch.cat(batches), [len(batch) for batch in batches], rng) if batches else iter(())

    def cut(
        self, order: Tensor, sizes: list[int], rng: torch.Generator | None = None, replayed: Tensor | None = None
    ) -> Iterator[Batch]:
        """These rows in batches of `sizes`. All but the samples is gathered once, which keeps a step short."""
        rows = self.rows[order].to(self.stream.task_ids.device)
        y, task = self.stream.train.y[rows].to(self.device), self.stream.task_ids[rows].to(self.device)
        replayed = task != (-1 if self.new_task is None else self.new_task) if replayed is None else replayed
        parts = [whole.split(sizes) for whole in (rows, order.to(self.device), y, task, replayed.to(self.device))]
        for x, chosen, places, y, task, replayed in zip(self.stream.views(parts[0], rng), *parts, strict=True):
            columns = {name: values[places] for name, values in self.columns.items()}
            yield Batch(x, y, task, replayed, columns, ids=chosen).with_features(self._features(chosen))

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        """Not augmented, and with one task in a batch."""
        by_task = torch.arange(len(self.rows)).split([len(own) for own in self.positions.values()])
        return self.batches([batch for rows in by_task if len(rows) for batch in rows.split(batch_size)])

    def replay(self, places: Tensor, rng: torch.Generator) -> Batch:
        """These rows as replayed ones, with the stream's augmentation."""
        rows = send(self.rows.index_select(0, places), self.stream.task_ids.device)
        x = self.stream.view(rows, rng)
        y = send(self.stream.train.y.index_select(0, rows), self.device)
        task = send(self.stream.task_ids.index_select(0, rows), self.device)
        columns = {name: values[send(places, self.device)] for name, values in self.columns.items()}
        return Batch(x, y, task, task >= 0, columns, ids=rows).with_features(self._features(rows))

    def _features(self, rows: Tensor) -> Tensor | None:
        known = self.stream.train_features
        return None if known is None else send(known[send(rows, known.device)], self.device)
