"""Columns of numbers and categories as a vector, whose inputs grow from task to task.

The *encoding* is plain data. `inputs` has an entry for each value of the vector:

- `[column, "number", mean, deviation]` is the scaled number, or 0 where it is missing;
- `[column, "missing"]` is 1 where the number is missing;
- `[column, "is", category]` is 1 for that category.

A task only appends inputs, and all earlier rows have 0 in those. So stored samples stay valid. `widths` says how
many inputs there were at each task, `kinds` which columns are read, and `constants` the value of each
column that did not vary at first, which gets no input.
"""

import copy
from typing import Any

import numpy as np
import polars as pl
import torch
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
"""For one column: in one task, and in all."""
FAR = 10
"""In deviations: a column whose median lies further from the training rows' mean gets a warning."""


class Features:
    """The input columns of some tables, whose rows count on from one table to the next.

    Args:
        y: Each row's class.
        ids: Each row's owner, if the table names them.
    """

    def __init__(
        self, tables: list[Table], kinds: dict[str, str], y: Tensor, ids: pl.Series | None, summary: Summary
    ) -> None:
        self.tables, self.kinds, self.y, self.ids, self.summary = tables, kinds, y, ids, summary
        self.numbers, self.categories = ([x for x in kinds if kinds[x] == kind] for kind in ("number", "category"))
        parts = zip(
            *([*own.numbers(self.numbers), *map(own.words, self.categories)] for own in tables), strict=True
        )
        self.frame = pl.DataFrame(dict(zip(self.numbers + self.categories, map(pl.concat, parts), strict=True)))
        self.values = {name: self.frame[name].unique().sort().to_list() for name in self.categories}
        self.frame = self.frame.cast({name: pl.Enum(values) for name, values in self.values.items()}).rechunk()

    def identities(self) -> Tensor:
        return torch.tensor(self.frame.hash_rows().to_numpy().view(np.int64))

    def fit(self, known: Encoding | None, tasks: list[Task], first_task: int, at_once: bool) -> Encoding:
        """Grows the encoding by the training rows of each task that it has not met, or of all of them `at_once`."""
        encoding: Encoding = copy.deepcopy(known) or {
            "kinds": self.kinds,
            "inputs": [],
            "constants": {},
            "widths": [],
        }
        new = tasks[len(encoding["widths"]) - first_task :]
        for number, task in enumerate(new):
            if not (at_once and number):
                rows = torch.cat([each.train for each in new]) if at_once else task.train
                encoding["inputs"] += self._further_inputs(encoding, rows.numpy())
            encoding["widths"].append(len(encoding["inputs"]))
        require(
            encoding["widths"][0], "no column varies among the first task's rows, so there is nothing to learn from"
        )
        return encoding

    def encode(self, encoding: Encoding, rows: Tensor) -> Tensor:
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
        """Tells the user what the encoding makes of these rows."""
        notes, warnings, codes = self.summary.notes, self.summary.warnings, self._codes(encoding)
        if is_for_training:
            kinds = {"numbers": self.numbers, "categories": [f"{x} ({len(set(codes[x].values()))})" for x in codes]}
            notes += [f"{kind}: {listed(names, 30)}" for kind, names in kinds.items() if names]
            labels = some_rows(pl.DataFrame(self.y.numpy())).to_series().to_numpy()
            warnings += [
                f"The column {name} alone gives the label away. If it is unknown when you predict, see data.ignore."
                for name in giveaways(some_rows(self.frame), labels)
            ]
        if gaps := [f"{name} ({count:,})" for name in self.numbers if (count := self.frame[name].null_count())]:
            notes.append(f"Missing numbers count as the training rows' mean: {listed(gaps)}.")
        for name, code in codes.items():
            if count := self.frame[name].is_in(list(set(self.values[name]) - code.keys())).sum():
                (warnings if 20 * count > len(self.y) else notes).append(
                    f"In {count:,} of {len(self.y):,} rows, {name} is none of the model's categories."
                )
        medians = some_rows(self.frame.tail(len(self.tables[-1]))).select(self.numbers).median()
        for name, _, mean, deviation in (each for each in encoding["inputs"] if each[1] == "number"):
            if (median := medians[name][0]) is not None and abs(median - mean) > FAR * deviation:
                warnings.append(
                    f"In {self.tables[-1].path.name}, {name} has the median {median:.6g}, where the first training "
                    f"rows had the mean {mean:.6g} and the deviation {deviation:.3g}. Is it in another unit?"
                )

    def _further_inputs(self, encoding: Encoding, rows: np.ndarray) -> list[list[Any]]:
        """No input is made of what a single row or owner had, since an exported model shows its encoding."""
        numbers, flags, categories = [], [], []
        owners = pl.Series(rows).cast(pl.UInt64)
        if self.ids is not None:
            owners = owners.zip_with(self.ids[rows] == "", self.ids[rows].hash())
        present = {tuple(each[:2]) for each in encoding["inputs"]}
        for name in self.numbers:
            values: Any = self.frame[name]
            if (name, "missing") not in present and values.has_nulls() and values[rows].has_nulls():
                flags.append([name, "missing"])
            if (name, "number") in present or not _are_several(owners.filter(values[rows].is_not_null())):
                continue
            values = values[rows]
            # The earlier rows all had the constant, which must stay 0.
            mean = encoding["constants"].pop(name, values.mean())
            deviation = ((values - mean) ** 2).mean() ** 0.5
            if deviation > 1e-12 * abs(mean):
                numbers.append([name, "number", mean, deviation])
            else:
                encoding["constants"][name] = mean
        for name, known in self._categories(encoding).items():
            if known.keys() >= set(self.values[name]):
                continue
            groups = pl.DataFrame({"value": self.frame[name][rows], "owner": owners}).group_by("value")
            counts = groups.agg(pl.len(), is_shared=pl.col("owner").min() < pl.col("owner").max()).cast(
                {"value": pl.String}
            )
            if not known and counts["is_shared"].to_list() == [True] and name not in encoding["constants"]:
                encoding["constants"][name] = counts["value"][0]
            taken = {
                *known,
                encoding["constants"].get(name),
                *respellings(dict(counts.select("value", "len").rows()), known),
            }
            new = counts.filter("is_shared", ~pl.col("value").is_in(list(taken - {None}))).sort(
                -pl.col("len").cast(int), "value"
            )
            chosen = new["value"][: min(NEW_CATEGORIES, MOST_CATEGORIES - len(known))]
            categories += [[name, "is", value] for value in sorted(chosen, key=lambda x: (x.lower(), x))]
        return numbers + flags + categories

    def _categories(self, encoding: Encoding) -> dict[str, dict[str, int]]:
        """For each column, the input of each category."""
        found: dict[str, dict[str, int]] = {name: {} for name in self.categories}
        for place, (name, kind, *values) in enumerate(encoding["inputs"]):
            if kind == "is":
                found[name][values[0]] = place
        return found

    def _codes(self, encoding: Encoding) -> dict[str, dict[str, int]]:
        """Likewise, with the other spellings of categories that these rows have."""
        codes = self._categories(encoding)
        for name, code in codes.items():
            if name in encoding["constants"]:
                code[encoding["constants"][name]] = -1
            new = dict.fromkeys(set(self.values[name]) - code.keys(), 1)
            code |= {value: code[usual] for value, usual in respellings(new, code).items()}
        return codes


def _are_several(owners: pl.Series) -> bool:
    return owners.min() != owners.max()
