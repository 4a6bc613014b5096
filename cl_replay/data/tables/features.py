"""Turns a table's numbers and categories into a vector of inputs, which can grow from task to task.

The *encoding* says how, as plain data. Its key `inputs` has an entry for each value of the vector:

- `[column, "number", mean, deviation]` is the standardised number, or 0 where it is missing.
- `[column, "missing"]` is 1 where the number is missing.
- `[column, "is", category]` is 1 where the column has that category.

A later task only appends inputs, and all earlier rows have 0 in those. Stored samples therefore stay valid.

The encoding has three more keys. `widths` is the number of inputs at each task, and `kinds` names the columns that
are read. `constants` holds the value of each column that did not vary at first. That value gets no input.
"""

import copy
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import polars as pl
import torch
from more_itertools import chunked
from torch import Tensor

from cl_replay.data import storage
from cl_replay.data.summary import Summary
from cl_replay.data.tables.columns import giveaways, some_rows
from cl_replay.data.tables.serving import respellings
from cl_replay.data.tables.table import Table
from cl_replay.data.tasks import Task
from cl_replay.errors import listed, require

Encoding = dict[str, Any]
NEW_CATEGORIES, MOST_CATEGORIES = 256, 1024
"""The most categories that a column can gain in one task, and the most that it can have in all."""
MANY_UNKNOWN = 0.05
"""A column gets a warning if more than this share of its rows have none of the model's categories."""
FAR = 10
"""A column gets a warning if its median lies more than this many deviations from the training rows' mean."""


class Features:
    """The input columns of one or more tables. The rows are numbered through, from one table to the next.

    Args:
        tables: The tables of the training split, followed by those of any test split.
        kinds: `number` or `category`, for each input column.
        y: Each row's class.
        ids: Each row's `data.id`, if that is set.
        summary: Receives the notes and warnings.
    """

    def __init__(
        self, tables: list[Table], kinds: dict[str, str], y: Tensor, ids: pl.Series | None, summary: Summary
    ) -> None:
        self.tables, self.kinds, self.y, self.ids, self.summary = tables, kinds, y, ids, summary
        self.numbers, categories = ([x for x in kinds if kinds[x] == kind] for kind in ("number", "category"))
        columns = (own.numbers(self.numbers) | {name: own.words(name) for name in categories} for own in tables)
        frame = pl.concat(map(pl.DataFrame, columns))
        self.values = {name: frame[name].unique().sort().to_list() for name in categories}
        """The distinct values of each column of categories."""
        self.frame = frame.cast({name: pl.Enum(values) for name, values in self.values.items()}).rechunk()

    def fit(self, known: Encoding | None, tasks: list[Task], first_task: int, at_once: bool) -> Encoding:
        """Returns the `known` encoding, extended by the training rows of the tasks that it has not seen.

        The tasks are added one by one, so that none depends on a later one. `at_once` fits them all together.
        """
        encoding = copy.deepcopy(known) or {"kinds": self.kinds, "inputs": [], "constants": {}, "widths": []}
        inputs, widths = encoding["inputs"], encoding["widths"]
        new = tasks[len(widths) - first_task :]
        for group in chunked(new, None if at_once else 1):
            inputs += self._further_inputs(encoding, torch.cat([task.train for task in group]).numpy())
            widths += [len(inputs)] * len(group)
        require(widths[0], "no column varies among the first task's rows, so there is nothing to learn from")
        return encoding

    def encode(self, encoding: Encoding, rows: Tensor) -> Tensor:
        """Returns the vectors of these rows."""
        dense, places = {}, {name: place for place, name in enumerate(self.frame.columns)}
        for place, (name, kind, *values) in enumerate(encoding["inputs"]):
            column = pl.nth(places[name])
            if kind != "is":
                own = ((column - values[0]) / values[1]).fill_null(0) if kind == "number" else column.is_null()
                dense[str(place)] = own.cast(pl.Float32)
        inputs_of = {
            name: torch.tensor([code.get(value, -1) for value in self.values[name]])
            for name, code in self._codes(encoding).items()
        }
        x = torch.from_numpy(storage.allocate([len(rows), len(encoding["inputs"])], np.dtype(np.float32))).zero_()
        # In chunks, so that nothing but the samples is as large as the table.
        for part, own in zip(storage.chunks(x), rows.split(storage.chunk_rows(x.shape)), strict=True):
            frame = self.frame[own.numpy()]
            if dense:
                part[:, list(map(int, dense))] = frame.select(**dense).to_torch()
            for name, input_of in inputs_of.items():
                inputs = input_of[frame[name].to_physical().cast(pl.Int64).to_torch()][:, None]
                part.scatter_add_(1, inputs.clamp_min(0), (inputs >= 0).float())
        return x

    def remark(self, encoding: Encoding, is_for_training: bool = True) -> None:
        """Adds notes and warnings about how the encoding treats these rows to the summary."""
        notes, warnings, codes = self.summary.notes, self.summary.warnings, self._codes(encoding)
        if is_for_training:
            categories = (f"{name} ({len(set(code.values()))})" for name, code in codes.items())
            notes += [f"numbers: {listed(self.numbers, 30)}", f"categories: {listed(categories, 30)}"]
            warnings += [
                f"The column {name} alone gives the label away. If it is unknown when you predict, see data.ignore."
                for name in giveaways(self.frame, self.y.numpy())
            ]
        if gaps := [
            f"{name} in {count:,} rows" for name in self.numbers if (count := self.frame[name].null_count())
        ]:
            notes.append(f"Missing numbers count as the training rows' mean: {listed(gaps)}.")
        for name, code in codes.items():
            if count := int(self.frame[name].is_in(list(self.values[name] - code.keys())).sum()):
                remarks = warnings if count > MANY_UNKNOWN * len(self.y) else notes
                remarks.append(f"In {count:,} of {len(self.y):,} rows, {name} is none of the model's categories.")
        warnings += self._far_numbers(encoding)

    def _far_numbers(self, encoding: Encoding) -> Iterator[str]:
        last = self.tables[-1]
        medians = some_rows(self.frame.tail(len(last))).select(self.numbers).median()
        for name, _, mean, deviation in (each for each in encoding["inputs"] if each[1] == "number"):
            if (median := medians[name][0]) is not None and abs(median - mean) > FAR * deviation:
                yield (
                    f"In {last.path.name}, {name} has the median {median:.6g}, where the first training rows had "
                    f"the mean {mean:.6g} and the deviation {deviation:.3g}. Is it in another unit?"
                )

    def _further_inputs(self, encoding: Encoding, rows: np.ndarray) -> list[list[Any]]:
        """Returns the inputs that these rows need and the encoding lacks.

        A value that only one row or one id has never becomes an input, because an exported model shows its
        encoding.
        """
        numbers, flags, categories, constants = [], [], [], encoding["constants"]
        owners = pl.Series(rows).cast(pl.UInt64)
        if self.ids is not None:
            owners = owners.zip_with(self.ids[rows] == "", self.ids[rows].hash())
        present = {tuple(each[:2]) for each in encoding["inputs"]}
        for name in self.numbers:
            column = self.frame[name]
            if (name, "number") not in present and (scale := _new_scale(column[rows], owners, constants)):
                numbers.append([name, "number", *scale])
            if (name, "missing") not in present and column.has_nulls() and column[rows].has_nulls():
                flags.append([name, "missing"])
        for name, known in self._categories(encoding).items():
            if self.values[name] - known.keys():
                categories += [
                    [name, "is", x] for x in _new_categories(self.frame[name][rows], owners, known, constants)
                ]
        return numbers + flags + categories

    def _categories(self, encoding: Encoding) -> dict[str, dict[str, int]]:
        """Returns, for each column, the position of each category's input. A constant has -1."""
        constants = encoding["constants"]
        found = {name: {constants[name]: -1} if name in constants else {} for name in self.values}
        for place, (name, kind, *values) in enumerate(encoding["inputs"]):
            if kind == "is":
                found[name][values[0]] = place
        return found

    def _codes(self, encoding: Encoding) -> dict[str, dict[str, int]]:
        """Returns `_categories`, together with the other spellings of those categories that these rows have."""
        codes = self._categories(encoding)
        for name, code in codes.items():
            new = dict.fromkeys(self.values[name] - code.keys(), 1)
            code |= {value: code[usual] for value, usual in respellings(new, code).items()}
        return codes


def _new_scale(values: Any, owners: pl.Series, constants: dict[str, Any]) -> list[float]:
    """Returns the mean and the deviation of a column of numbers. One that does not vary joins the `constants`."""
    owners = owners.filter(values.is_not_null())
    if owners.min() != owners.max():
        # The earlier rows all had the constant, which must stay 0.
        mean = constants.pop(values.name, values.mean())
        deviation = ((values - mean) ** 2).mean() ** 0.5
        if deviation > 1e-12 * abs(mean):
            return [mean, deviation]
        constants[values.name] = mean
    return []


def _new_categories(values: pl.Series, owners: pl.Series, known: Collection[str], constants: dict) -> list[str]:
    """Returns the commonest categories that are not `known`. A column's only value joins the `constants`."""
    groups = pl.DataFrame({"value": values, "owner": owners}).group_by("value")
    counts = groups.agg(pl.len(), is_shared=pl.col("owner").min() < pl.col("owner").max())
    sizes, shared = dict(counts.select("value", "len").rows()), sorted(counts.filter("is_shared")["value"])
    if not known and len(sizes) == len(shared) == 1:
        constants[values.name] = shared[0]
        return []
    taken = {*known, *respellings(sizes, known)}
    new = sorted((value for value in shared if value not in taken), key=sizes.__getitem__, reverse=True)
    room = min(NEW_CATEGORIES, MOST_CATEGORIES - len(known))
    return sorted(sorted(new[:room]), key=str.lower)
