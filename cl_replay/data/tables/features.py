"""Columns of numbers and categories as a vector: scaled numbers, flags for missing ones, and one-hot categories."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from cl_replay.data import storage
from cl_replay.data.readers.reading import listed
from cl_replay.data.summary import Remarks
from cl_replay.data.tables.settings import Encoding, TableSettings
from cl_replay.data.tables.table import MISSING, Table, as_dates, by_distinct, plain_name
from cl_replay.errors import require

MOST_CATEGORIES = 256
LOOKED_AT = 5000
"""The rows by which a column's kind is judged, and whether it gives the label away."""
ENOUGH_ROWS = 20
FAR = 10
"""In deviations: a column whose median lies further from the training rows' mean gets a warning."""
DATE_FORMS = ("%Y-%m-%d", "%Y-%m", "%d-%m-%Y", "%m-%d-%Y")
LIKE_A_NUMBER = r"^[-+\u{2212}(']?\p{Sc}?\s*[-+]?[.,]?\d[\d.,'\u{2019}\s]*([eE][-+]?\d+)?\s*[%\p{Sc})-]?$"


class Features:
    """The input columns of some tables, whose rows count on from one table to the next."""

    def __init__(self, tables: list[Table], numbers: list[str], categories: list[str]) -> None:
        self.tables, self.numbers, self.categories = tables, numbers, categories
        columns = dict(zip(numbers, zip(*(table.numbers(numbers) for table in tables), strict=True), strict=True))
        columns |= {name: tuple(_categories(table, name) for table in tables) for name in categories}
        self.frame = pl.DataFrame({name: pl.concat(parts) for name, parts in columns.items()})

    @classmethod
    def chosen(cls, tables: list[Table], settings: TableSettings, remarks: Remarks) -> "Features":
        """The first table says of which kind each column is."""
        table, numbers, categories = tables[0], [], []
        stated = _named(table, settings, "categories")
        for name in _input_columns(table, settings, remarks):
            words = _spread(table.column(name).drop_nulls()).cast(pl.String).str.strip_chars()
            words = words.filter(~words.str.to_lowercase().is_in(MISSING))
            if name in stated:
                categories.append(name.strip())
            elif words.is_empty():
                remarks.left_out.append(f"the empty column {name}")
            elif table.column(name).dtype.is_numeric():
                numbers.append(name.strip())
            elif 2 * _count_dates(words) > len(words) > 2 * _count_numbers(words):
                remarks.warnings.append(f"The column {name} holds dates, and is left out: see data.task_period.")
            elif 2 * words.str.contains(LIKE_A_NUMBER).sum() >= len(words):
                numbers.append(name.strip())
            elif len(words) >= ENOUGH_ROWS and words.n_unique() > 0.9 * len(words):
                remarks.warnings.append(
                    f"The column {name} looks like an id or free text, and is left out: "
                    "name it in data.id, data.text, data.image or data.ignore."
                )
            else:
                categories.append(name.strip())
        unused = [name for name in stated if name.strip() not in categories]
        require(not unused, f"data.categories: {listed(unused)} is no input: add it to data.features")
        require(numbers or categories, f"{table.path} has no column to learn from. {' '.join(remarks.warnings)}")
        return cls(tables, sorted(numbers, key=plain_name), sorted(categories, key=plain_name))

    def fit(self, rows: Tensor, labels: Tensor, remarks: Remarks) -> Encoding:
        """To these rows alone."""
        is_used = np.zeros(self.frame.height, bool)
        is_used[rows.numpy()] = True
        numbers, flags, categories, mask = {}, [], {}, pl.Series(is_used)
        for name in self.numbers:
            values: Any = self.frame[name].filter(mask)
            mean, deviation = values.mean() or 0.0, values.std(ddof=0) or 0.0
            numbers[name] = [mean, deviation if deviation > 1e-12 * abs(mean) else 1.0]
            if values.has_nulls():
                flags.append(name)
        for name in self.categories:
            counts = self.frame[name].filter(mask).rename("value").value_counts()
            categories[name] = sorted(
                counts.sort("count", "value", descending=[True, False])["value"][:MOST_CATEGORIES]
            )
        kinds = {"numbers": numbers, "categories": [f"{name} ({len(own)})" for name, own in categories.items()]}
        remarks.notes += [f"{kind}: {listed(names, 30)}" for kind, names in kinds.items() if names]
        sample = _spread(pl.Series(np.arange(len(rows)))).to_numpy().copy()
        remarks.warnings += self._doubts(self.frame[rows[sample].numpy()], labels[sample].numpy())
        return {"numbers": numbers, "flags": flags, "categories": categories}

    def encode(self, encoding: Encoding, parts: list[Tensor], remarks: Remarks) -> list[Tensor]:
        """The samples for each tensor of row numbers."""
        scaled = [
            (pl.nth(n) - mean) / deviation for n, (mean, deviation) in enumerate(encoding["numbers"].values())
        ]
        dense = [each.fill_null(0) for each in scaled]
        dense += [pl.nth(self.numbers.index(name)).is_null() for name in encoding["flags"]]
        codes, width = [], len(dense)
        for name, known in encoding["categories"].items():
            codes.append(self.frame[name].replace_strict(known, range(width, width + len(known)), default=-1))
            width += len(known)
        self._remark(encoding, codes, remarks)
        as_floats = [each.cast(pl.Float32).alias(str(number)) for number, each in enumerate(dense)]
        rows, size = torch.cat(parts).numpy(), storage.chunk_rows([0, width]) // 4 + 1
        samples = storage.allocate([len(rows) + 1, width], np.dtype(np.float32))
        places = np.full(self.frame.height, -1)  # A row that is not asked for lands in the last row.
        places[rows] = np.arange(len(rows))
        # In the file's order and in chunks, so that nothing but the samples is as large as the table.
        for start in range(0, self.frame.height, size):
            frame = self.frame.slice(start, size)
            chunk = np.zeros((frame.height, width + 1), np.float32)  # A new category lands in the last column.
            if dense:
                chunk[:, : len(dense)] = frame.select(as_floats).to_numpy(order="c")
            for each in codes:
                chunk[np.arange(frame.height), each.slice(start, size).to_numpy()] = 1
            samples[places[start : start + size]] = chunk[:, :-1]
        return [torch.from_numpy(x) for x in np.split(samples, np.cumsum(list(map(len, parts))))[:-1]]

    def identities(self) -> np.ndarray:
        return self.frame.hash_rows().to_numpy()

    def _remark(self, encoding: Encoding, codes: list[pl.Series], remarks: Remarks) -> None:
        gaps = [f"{name} ({count:,})" for name in self.numbers if (count := self.frame[name].null_count())]
        if gaps:
            remarks.notes.append(f"Missing numbers count as the training rows' mean: {listed(gaps)}.")
        for name, own in zip(self.categories, codes, strict=True):
            if len(new := self.frame[name].filter(own < 0)):
                examples = listed(map(repr, new.unique(maintain_order=True).head(100)), 3)
                (remarks.warnings if 20 * len(new) > len(own) else remarks.notes).append(
                    f"In {len(new):,} of {len(own):,} rows, {name} is none of the model's categories: {examples}."
                )
        start = 0
        for table in self.tables:
            for name, (mean, deviation) in encoding["numbers"].items():
                median: Any = _spread(self.frame[name].slice(start, len(table))).median()
                if median is not None and abs(median - mean) > FAR * deviation:
                    remarks.warnings.append(
                        f"In {table.path.name}, {name} has the median {median:.6g}, where the training rows had "
                        f"the mean {mean:.6g} and the deviation {deviation:.3g}. Is it in another unit?"
                    )
            start += len(table)

    def _doubts(self, sample: pl.DataFrame, labels: np.ndarray) -> Iterator[str]:
        counts = np.bincount(labels)
        for column in sample if len(labels) >= ENOUGH_ROWS else ():
            # In a column's order, nearly every row then has a neighbour of its own class.
            y = labels[column.rank("ordinal").fill_null(0).to_numpy().argsort(kind="stable")]
            is_same = y[1:] == y[:-1]
            shares = np.bincount(y, np.r_[is_same, False] | np.r_[False, is_same])[counts > 1] / counts[counts > 1]
            if len(shares) > 1 and shares.mean() >= 0.99:
                yield (
                    f"The column {column.name} alone gives the label away. "
                    "If it is not known when you predict, name it in data.ignore."
                )
            elif column.dtype.is_numeric() and _is_like_an_id(column, self.frame.height):
                yield f"The column {column.name} looks like an id. If it is one, name it in data.id or data.ignore."


def _is_like_an_id(sample: pl.Series, rows: int) -> bool:
    if sample.has_nulls() or not sample.is_unique().all() or (sample != sample.round()).any():
        return False
    return sample.name.lower().endswith("id") or bool(np.ptp(sample.to_numpy()) < 2 * rows)


def _spread(values: pl.Series) -> pl.Series:
    """Some of the values, shuffled the same way every time."""
    return values.gather(np.random.default_rng(0).choice(len(values), min(len(values), LOOKED_AT), replace=False))


def _count_dates(words: pl.Series) -> int:
    return max(as_dates(words, form).count() for form in DATE_FORMS)


def _count_numbers(words: pl.Series) -> int:
    return words.cast(pl.Float64, strict=False).count()


def _named(table: Table, settings: TableSettings, role: str) -> list[str]:
    given = getattr(settings, role) or []
    return [table.column(name, role).name for name in ([given] if isinstance(given, str) else given)]


def _input_columns(table: Table, settings: TableSettings, remarks: Remarks) -> list[str]:
    chosen = _named(table, settings, "features")
    ignored = [table.find(name) or table.column(name, "ignore").name for name in settings.ignore or []]
    both = set(chosen) & {*ignored, *_named(table, settings, "label")}
    require(not both, f"data.features names {listed(both)}, which is the label, or is in data.ignore")
    others = [name for role in ("label", "id", "task_by") for name in _named(table, settings, role)]
    rest = [name for name in table.frame.columns if name not in (*others, *ignored)]
    unnamed = [name for name in rest if not plain_name(name.split("_duplicated_")[0])]
    if any(table.frame[name].count() for name in unnamed):
        remarks.left_out.append("a column with no name")
    return list(dict.fromkeys(chosen)) or [name for name in rest if name not in unnamed]


def _categories(table: Table, name: str) -> pl.Series:
    return by_distinct(table.words(name), lambda words: words.str.to_lowercase())
