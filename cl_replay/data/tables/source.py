"""Tables as a source: their labels, their tasks, and their inputs of whichever kind."""

import os
import re
from dataclasses import replace
from itertools import chain
from typing import Any

import polars as pl
import torch
from torch import Tensor

from cl_replay.common.hashing import sha256
from cl_replay.common.limits import MAX_CLASSES, MAX_TASKS
from cl_replay.data.readers.arrays import as_samples
from cl_replay.data.readers.domain_folders import images_by_domain
from cl_replay.data.readers.image_folder import read_files
from cl_replay.data.readers.reading import Reading, require_distinct
from cl_replay.data.source import Source, form_of
from cl_replay.data.stream import fingerprint
from cl_replay.data.summary import Summary
from cl_replay.data.tables.columns import choose_kinds
from cl_replay.data.tables.features import Features
from cl_replay.data.tables.files import read_table
from cl_replay.data.tables.finding import find_splits, is_table
from cl_replay.data.tables.serving import MISSING, respellings
from cl_replay.data.tables.table import Table, by_distinct, plain_name
from cl_replay.data.tables.texts import Texts
from cl_replay.data.tasks import Task, grouped
from cl_replay.errors import listed, require

PERIODS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "quarter": "%Y-Q%q", "year": "%Y"}
MANY_VALUES = 50
"""A label with more whole numbers than this, of which many are rare, looks like a count."""
AS_CLASSES = "If these are the classes, name the column in data.categories too"


def read_tables(reading: Reading, summary: Summary) -> Source:
    """For a trained model there need be no `label`. All rows then have one class, with no name."""
    if is_table(reading.path, has_label=bool(reading.label)):
        splits = _read_splits(reading, summary)
        content: list[Any] = [sha256([table.path]) for table in chain(*splits.values())]
    else:
        splits, reading = _domains(reading, summary), replace(reading, label="label", image="image")
        content = [table.frame.drop("image").rows() for table in chain(*splits.values())]
    tables = list(chain(*splits.values()))
    for name, own in splits.items():
        summary.add_split(name, sum(map(len, own)))
    require(
        reading.label or reading.like,
        f"say which column holds the classes: data.label, of {listed(tables[0].frame.columns, 30)}",
    )
    y, names = _labels(tables, reading) if reading.label else (torch.zeros(sum(map(len, tables))).long(), [""])
    has_ids = reading.id and (reading.id in tables[0] or not reading.like or reading.label)
    ids = pl.concat([table.words(str(reading.id)) for table in tables]) if has_ids else None
    x: Any
    if reading.image:
        x = _images(tables, reading, summary)
    elif reading.text:
        x, summary.axes = Texts(tables, reading.text, summary), "NT"
    else:
        kinds = reading.encoding["kinds"] if reading.encoding else choose_kinds(tables[0], reading, summary)
        x, summary.axes = Features(tables, kinds, y, ids, summary), "NF"
    are_numbers = all(re.fullmatch("0|[1-9][0-9]*", name) for name in names)
    source = Source(x, y, list(map(int if are_numbers else str, names)), names, summary, scenario="class", ids=ids)
    source.tasks = (
        _tasks(source, tables, reading)
        if reading.task_by
        else [Task(torch.arange(len(y)), list(range(len(names))))]
    )
    source.fingerprint, source.form = fingerprint([x] if reading.image else [], repr(content)), form_of(y, names)
    source.shown = {"row": pl.concat([table.row_numbers for table in tables])}
    for name in filter(None, [has_ids and reading.id, reading.text, reading.image]):
        source.shown[name] = pl.concat([table.column(name).cast(pl.String) for table in tables])
    return source


def _read_splits(reading: Reading, summary: Summary) -> dict[str, list[Table]]:
    splits: dict[str, list[Table]] = {}
    found = find_splits(reading.path, reading.stated)
    first = next(iter(found.values()))[0]
    for name, files in found.items():
        tables = [read_table(file, reading, summary, file == first or bool(reading.encoding)) for file in files]
        if splits and reading.label and not reading.splits and not _is_labelled(tables[0], reading.label):
            summary.warnings.append(f"{name} has no labels, so the test rows are a part of {next(iter(splits))}.")
        else:
            splits[name] = tables
    return splits


def _is_labelled(table: Table, label: str) -> bool:
    """Competitions leave the column out or empty, and hubs fill it with -1."""
    return label in table and not table.words(label).is_in(["", "-1"]).all()


def _domains(reading: Reading, summary: Summary) -> dict[str, list[Table]]:
    """`domain/class/photo.jpg`, as a table for each split."""
    splits = {}
    for name, rows in images_by_domain(reading.path.absolute(), reading.stated, summary).items():
        frame = pl.DataFrame(rows, ["image", "label", "folder"], orient="row")
        splits[name] = [Table(reading.path / name, frame, pl.Series(range(1, len(rows) + 1)))]
    return splits


def _images(tables: list[Table], reading: Reading, summary: Summary) -> Any:
    """Their paths start from the table's folder."""
    paths, name = [], str(reading.image)
    for table in tables:
        own = [
            table.path.parent / each.replace("\\", "/")
            for each in table.column(name).cast(pl.String).fill_null("").str.strip_chars()
        ]
        is_gone = pl.Series([not os.path.isfile(path) for path in own])  # noqa: PTH113 (Path raises on long text)
        table.refuse(name, is_gone, f"which is no file. Paths start from {table.path.parent}")
        paths += own
    pixels, summary.axes = read_files(paths, reading, summary)
    return pixels if reading.lazy else as_samples({name: pixels}, summary.axes, reading.like)[0][0]


def _labels(tables: list[Table], reading: Reading) -> tuple[Tensor, list[str]]:
    """Each row's class, and the classes' names. A new or rare spelling joins the one class that it looks like."""
    name, columns = str(reading.label), [table.words(str(reading.label)) for table in tables]
    counts = dict(pl.concat(columns).alias("label").value_counts().rows())
    require(len(counts) <= MAX_CLASSES, f"{name} has {len(counts):,} classes; the limit is {MAX_CLASSES:,}")
    is_exact = plain_name(name) in map(plain_name, reading.categories or ())
    known = set(chain(*reading.like.names)) if reading.like else set()
    usual = {} if is_exact else respellings(counts, known)
    names = _sorted({usual.get(each, each) for each in counts})
    gaps = [each for each in counts if each.lower() in MISSING]
    is_numeric = len(names) > len(gaps) and all(_is_number(each) or each in gaps for each in names)
    for table, labels in zip(tables, columns, strict=True):
        table.refuse(name, labels.is_in(gaps if is_numeric else [""]), "so it has no class: label it, or drop it")
    if not is_exact and not known.issuperset(names):
        require_distinct([*known, *names], f"Spell them one way. {AS_CLASSES}")
        is_count = len(counts) > MANY_VALUES and 10 * sum(count < 3 for count in counts.values()) > len(counts)
        require(
            not is_numeric or reading.like or reading.encoding or not (is_count or "." in "".join(names)),
            f"{name} looks like a quantity, not a class. For regression, use ReplayLoop. {AS_CLASSES}",
        )
    return _positions(pl.concat(columns).replace(usual), names), names


def _tasks(source: Source, tables: list[Table], reading: Reading) -> list[Task]:
    """A task has the classes of its own rows, so they may recur, and new ones may come at any time."""
    column, summary = str(reading.task_by), source.summary
    values = pl.concat([table.words(column) for table in tables])
    if reading.task_period:
        dates = pl.concat([table.dates(column, reading.date_format) for table in tables])
        # Within a day, the text orders the times.
        ranks = dates.cast(pl.Int64) * 2**32 + by_distinct(values, lambda texts: texts.rank("dense"))
        source.times, values = (
            torch.tensor(ranks.to_numpy()),
            by_distinct(dates, lambda x: x.dt.strftime(PERIODS[str(reading.task_period)])),
        )
    for table in tables:
        table.refuse(
            column, table.column(column).cast(pl.String).fill_null("").str.strip_chars() == "", "so it has no task"
        )
    every = values.unique(maintain_order=True).to_list()
    require(
        len(every) <= MAX_TASKS, f"data.task_by gives over {MAX_TASKS:,} tasks. For dates, set data.task_period"
    )
    require(
        len(set(map(str.casefold, every))) == len(every), f"some of the tasks {listed(every)} differ only in case"
    )
    names = values.head(summary.splits["train"]["samples"]).unique(maintain_order=True).to_list()
    if reading.task_order is not None:
        names = _stated_order(reading.task_order, names)
    elif all(re.fullmatch(r"-?\d+(\.\d+)?|\d{4}[-/ ]?[QW]?\d\d?([-/]\d\d?)?", name) for name in names):
        names = _sorted(names)
    else:
        summary.notes.append("The tasks are in the order of their first rows. For another, set data.task_order.")
    unused, *by_task = grouped(torch.arange(len(values)), _positions(values, names) + 1, len(names) + 1)
    if others := [name for name in every if name not in names]:
        require(
            reading.task_order,
            f"{tables[-1].path.name} has rows of {listed(others)}, and no training row has. "
            "To leave those out, set data.task_order. To measure on them, use cl-replay test --input",
        )
        summary.left_out.append(f"{len(unused):,} rows of {listed(others)}")
    summary.notes.insert(0, f"tasks by {column}: {listed(names, 24)}")
    return [
        Task(rows, source.y[rows].bincount().nonzero()[:, 0].tolist(), name)
        for rows, name in zip(by_task, names, strict=True)
    ]


def _stated_order(order: list[Any], found: list[str]) -> list[str]:
    """YAML reads 1.10 as the number 1.1, so a number must fit exactly one task."""
    names = []
    for given in order:
        fitting = [
            x for x in found if (_is_number(x) and float(x) == given) or x in (str(given), str(given).lower())
        ]
        require(fitting, f"data.task_order: no row has {given}; there are {listed(found)}")
        require(not fitting[1:], f"data.task_order: {given} can mean any of {listed(fitting)}: put it in quotes")
        names += fitting
    require(len(set(names)) == len(names) > 0, "data.task_order must name each task once")
    return names


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", text))


def _sorted(names: Any) -> list[str]:
    """Numbers by their value, also within a name."""
    if all(map(_is_number, names)):
        return sorted(names, key=lambda name: (float(name), name))
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def _positions(values: pl.Series, names: list[str]) -> Tensor:
    return torch.tensor(
        values.replace_strict(names, range(len(names)), default=-1, return_dtype=pl.Int64).to_numpy()
    )
