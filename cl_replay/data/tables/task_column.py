"""A task for each value of a table's column, or for each period of its dates."""

import re
from typing import Any

import polars as pl
import torch
from more_itertools import all_unique
from torch import Tensor

from cl_replay.common.limits import MAX_TASKS
from cl_replay.data.readers.reading import Reading, is_number
from cl_replay.data.summary import Summary
from cl_replay.data.tables.labels import naturally_sorted, positions
from cl_replay.data.tables.table import Table, by_distinct
from cl_replay.data.tasks import Task, grouped
from cl_replay.errors import listed, require

PERIODS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "quarter": "%Y-Q%q", "year": "%Y"}
NUMBER_OR_PERIOD = re.compile(r"-?\d+(\.\d+)?|\d{4}[-/ ]?[QW]?\d\d?([-/]\d\d?)?")


def tasks_by_column(
    tables: list[Table], y: Tensor, reading: Reading, summary: Summary
) -> tuple[list[Task], Tensor | None]:
    """Returns the tasks and, if they are periods, a number for each row that rises with its time.

    A task has the classes of its own rows. Classes may therefore recur, and new ones may come at any time.
    """
    column, times = str(reading.task_by), None
    values = pl.concat([table.filled(column) for table in tables])
    if period := reading.task_period:
        dates = pl.concat([table.dates(column, reading.date_format) for table in tables])
        # Within a day, the text orders the times.
        times = torch.tensor((dates.cast(int) * 2**32 + by_distinct(values, lambda x: x.rank("dense"))).to_numpy())
        values = by_distinct(dates, lambda x: x.dt.strftime(PERIODS[period]))
    names = _task_names(values.head(summary.splits["train"]["samples"]), reading.task_order)
    unused, *by_task = grouped(torch.arange(len(y)), positions(values, names) + 1, len(names) + 1)
    if len(unused):
        others = listed(values.gather(unused.numpy()).unique().sort())
        require(
            reading.task_order,
            f"{tables[-1].path.name} has rows of the tasks {others}, which have no training rows. "
            "To leave those out, set data.task_order. To measure on them, use cl-replay test --input",
        )
        summary.left_out.append(f"{len(unused):,} rows of {others}")
    summary.notes.append(f"tasks by {column}: {listed(names, 24)}")
    return [Task(rows, y[rows].unique().tolist(), name) for rows, name in zip(by_task, names, strict=True)], times


def _task_names(values: pl.Series, order: list[Any] | None) -> list[str]:
    """Returns the tasks' names in the stated `order`.

    Without one, numbers and periods are sorted, and other values come in the order in which they first appear.
    """
    found = values.unique(maintain_order=True).to_list()
    require(
        len(found) <= MAX_TASKS, f"data.task_by gives over {MAX_TASKS:,} tasks. For dates, set data.task_period"
    )
    require(all_unique(found, str.casefold), f"some of the tasks {listed(found)} differ only in case")
    if order is None:
        return naturally_sorted(found) if all(map(NUMBER_OR_PERIOD.fullmatch, found)) else found
    names = []
    for given in order:
        # YAML reads 1.10 as the number 1.1, so a number is accepted only if it matches exactly one task.
        fitting = [x for x in found if (is_number(x) and float(x) == given) or x.lower() == str(given).lower()]
        require(fitting, f"data.task_order: no row has {given}; there are {listed(found)}")
        require(len(fitting) == 1, f"data.task_order: {given} can mean any of {listed(fitting)}: put it in quotes")
        names += fitting
    require(names and all_unique(names), "data.task_order must name each task once")
    return names
