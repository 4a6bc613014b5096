"""Chooses which of a table's columns are inputs, and whether each holds numbers or categories."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from cl_replay.data.readers.reading import Reading
from cl_replay.data.summary import Summary
from cl_replay.data.tables.serving import MISSING
from cl_replay.data.tables.table import Table, date_readings, is_plain, number_parts, plain_name
from cl_replay.errors import listed, require

LOOKED_AT = 5000
"""How many rows are used to judge a column's kind, and whether it gives the label away."""
ENOUGH_ROWS = 20
FEW_VALUES = 20
"""Numbers with different units, such as 1st and 2nd, are categories if there are at most this many distinct ones.
"""


def choose_kinds(table: Table, reading: Reading, summary: Summary) -> dict[str, str]:
    """Returns `number` or `category` for each input column."""

    def columns(names: Sequence[str | None] | None) -> set[str]:
        return {table.column(name).name for name in names or () if name}

    label, ignored, chosen, stated = map(
        columns, [[reading.label], reading.ignore, reading.features, reading.categories]
    )
    require(
        chosen.isdisjoint(label | ignored), "data.features names a column which is the label, or is in data.ignore"
    )
    names = chosen or set(table.frame.columns) - label - ignored - columns([reading.id, reading.task_by])
    require(
        stated <= names | label, f"data.categories: {listed(stated - names)} is no input: add it to data.features"
    )
    sample, kinds = some_rows(table.frame), {}
    for name in sorted(names, key=plain_name):
        kind = "category" if name in stated else _kind_of(sample[name], len(table), name in chosen)
        if kind in ("number", "category"):
            kinds[name.strip()] = kind
        elif kind:
            summary.warnings.append(f"The column {name.strip() or 'with no name'} is left out, since it {kind}.")
    require(kinds, f"{table.path} has no column to learn from. {' '.join(summary.warnings)}")
    return kinds


def some_rows(rows: Any) -> Any:
    """Returns a shuffled sample of a frame's or an array's rows, which is the same every time."""
    return rows[np.random.default_rng(0).choice(len(rows), min(len(rows), LOOKED_AT), replace=False)]


def giveaways(frame: pl.DataFrame, labels: np.ndarray) -> Iterator[str]:
    """Yields the columns that give the label away.

    A column does so if, with the rows sorted by it, nearly every row has a neighbour of its own class.
    """
    labels = some_rows(labels)
    counts = np.bincount(labels)
    for column in some_rows(frame) if len(labels) >= ENOUGH_ROWS else ():
        y = labels[column.arg_sort().to_numpy()]
        is_same = y[1:] == y[:-1]
        shares = np.bincount(y, np.r_[is_same, False] | np.r_[False, is_same])[counts > 1] / counts[counts > 1]
        if len(shares) > 1 and shares.mean() >= 0.99:
            yield column.name


def _kind_of(sample: pl.Series, rows: int, is_chosen: bool) -> str:
    """Returns `number`, `category`, or the reason to leave the column out. For an empty column that is ""."""
    if not is_plain(sample):
        return f"holds {sample.dtype}"
    words = sample.drop_nulls()
    if not sample.dtype.is_numeric():
        words = words.cast(pl.String).str.strip_chars()
        words = words.filter(~words.str.to_lowercase().is_in(MISSING))
    if words.is_empty():
        return ""
    if not plain_name(sample.name.split("_duplicated_")[0]):
        return "may be an index"
    values = words.cast(pl.Float64, strict=False).drop_nulls()
    is_unique = len(words) >= ENOUGH_ROWS and words.n_unique() > 0.9 * len(words)
    if 2 * len(values) < len(words):
        if 2 * max(map(pl.Series.count, date_readings(words))) > len(words):
            return "holds dates: see data.task_period"
        units = number_parts(words)["unit"].drop_nulls()
        if 2 * len(units) >= len(words) and (units.n_unique() == 1 or words.n_unique() > FEW_VALUES):
            return "number"
        return "looks like an id or free text: see data.id, data.text and data.image" if is_unique else "category"
    counts_rows = is_unique and not is_chosen and (values == values.round()).all() and values.is_unique().all()
    if counts_rows and (sample.name.lower().endswith("id") or np.ptp(values.to_numpy()) < 2 * rows):
        return "looks like an id: name it in data.id, or in data.features to use it"
    return "number"
