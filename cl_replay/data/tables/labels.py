"""A table's column of classes."""

import re
from collections.abc import Collection

import polars as pl
import torch
from torch import Tensor

from cl_replay.common.limits import MAX_CLASSES
from cl_replay.data.readers.reading import Reading, is_number, require_distinct, require_no_gaps
from cl_replay.data.tables.serving import respellings
from cl_replay.data.tables.table import Table, plain_name
from cl_replay.errors import listed, require

MANY_VALUES = 50
"""A label with more whole numbers than this, of which many are rare, looks like a count."""
AS_CLASSES = "If these are the classes, name the column in data.categories too"


def read_labels(tables: list[Table], reading: Reading) -> tuple[Tensor, list[str]]:
    """Returns each row's class, and the classes' names. Rows for a trained model to predict need no labels."""
    if not (column := reading.label):
        require(
            reading.like,
            f"say which column holds the classes: set data.label to one of {listed(tables[0].frame.columns)}",
        )
        return torch.zeros(sum(map(len, tables))).long(), [""]
    labels = pl.concat([table.filled(column) for table in tables])
    counts: dict[str, int] = dict(labels.alias("label").value_counts().rows())
    require(len(counts) <= MAX_CLASSES, f"{column} has {len(counts):,} classes; the limit is {MAX_CLASSES:,}")
    usual: dict[str, str] = {}
    known = reading.known_classes
    if plain_name(column) not in map(plain_name, reading.categories or ()):
        usual = respellings(counts, known)  # A new or rare spelling joins the one class that it looks like.
        if new := {name: counts[name] for name in counts.keys() - usual.keys() - known}:
            require_distinct(sorted(known.union(new)), f"Spell them one way. {AS_CLASSES}")
            require(
                known or reading.encoding or not _is_quantity(new),
                f"{column} looks like a quantity, not a class. For regression, use ReplayLoop. {AS_CLASSES}",
            )
    names = naturally_sorted({usual.get(name, name) for name in counts})
    require_no_gaps(names, column)
    return positions(labels.replace(usual), names), names


def _is_quantity(counts: dict[str, int]) -> bool:
    is_count = len(counts) > MANY_VALUES and 10 * sum(count < 3 for count in counts.values()) > len(counts)
    return all(map(is_number, counts)) and (is_count or "." in "".join(counts))


def naturally_sorted(names: Collection[str]) -> list[str]:
    """Sorts names so that numbers are in the order of their values, even within a name: `a2` precedes `a10`."""
    if all(map(is_number, names)):
        return sorted(sorted(names), key=float)
    return sorted(sorted(names), key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def positions(values: pl.Series, names: list[str]) -> Tensor:
    """Returns the position of each value among the names, or -1 if it is not among them."""
    found = values.replace_strict(names, range(len(names)), default=-1, return_dtype=pl.Int64)
    return torch.tensor(found.to_numpy())
