"""Builds a `Source` from tables, whose inputs may be numbers and categories, texts, or paths of images."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import torch
from torch import Tensor

from cl_replay.common.hashing import sha256
from cl_replay.data.layout import TOKENS
from cl_replay.data.readers.axes import FEATURES
from cl_replay.data.readers.domain_folders import images_by_domain
from cl_replay.data.readers.image_folder import read_files
from cl_replay.data.readers.reading import Reading
from cl_replay.data.source import Source, form_of
from cl_replay.data.stream import fingerprint
from cl_replay.data.summary import Summary
from cl_replay.data.tables.columns import choose_kinds
from cl_replay.data.tables.features import Features
from cl_replay.data.tables.files import read_table
from cl_replay.data.tables.finding import find_splits, is_table
from cl_replay.data.tables.labels import read_labels
from cl_replay.data.tables.table import Table
from cl_replay.data.tables.task_column import tasks_by_column
from cl_replay.data.tables.texts import Texts
from cl_replay.data.tasks import Task


def read_tables(reading: Reading, summary: Summary) -> Source:
    """Reads the tables of a source. With `task_by: folder`, a table is first made from the folders' images."""
    if is_table(reading.path, has_label=bool(reading.label)):
        tables = _read_splits(reading, summary)
        content: list[Any] = [sha256([table.path]) for table in tables]
    else:
        tables, reading = _list_domains(reading, summary), replace(reading, label="label", image="image")
        content = [table.frame.drop("image").rows() for table in tables]
    y, names = read_labels(tables, reading)
    shown = {"row": pl.concat([table.row_numbers for table in tables])}
    # Rows to predict need no ids.
    id_column = reading.id if reading.label or (reading.id and reading.id in tables[0]) else None
    for name in filter(None, [id_column, reading.text, reading.image]):
        shown[name] = pl.concat([table.texts(name) for table in tables])
    ids = pl.concat([table.words(id_column) for table in tables]) if id_column else None
    x = _inputs(tables, y, ids, reading, summary)
    are_numbers = all(re.fullmatch("0|[1-9][0-9]*", name) for name in names)
    source = Source(
        x,
        y,
        list(map(int if are_numbers else str, names)),
        names,
        summary,
        tasks=[Task(torch.arange(len(y)), list(range(len(names))))],
        scenario="class",
        ids=ids,
        shown=shown,
        fingerprint=fingerprint([x] if reading.image else [], repr(content)),
        form=form_of(y, names),
    )
    if reading.task_by:
        source.tasks, source.times = tasks_by_column(tables, y, reading, summary)
    return source


def _inputs(tables: list[Table], y: Tensor, ids: pl.Series | None, reading: Reading, summary: Summary) -> Any:
    if reading.image:
        return read_files([path for own in tables for path in _image_paths(own, reading.image)], reading, summary)
    if reading.text:
        summary.axes = TOKENS
        return Texts(pl.concat([table.texts(reading.text) for table in tables]), summary)
    summary.axes = FEATURES
    kinds = reading.encoding["kinds"] if reading.encoding else choose_kinds(tables[0], reading, summary)
    return Features(tables, kinds, y, ids, summary)


def _read_splits(reading: Reading, summary: Summary) -> list[Table]:
    """Returns the tables of the training split, and then those of any test split."""
    tables: list[Table] = []
    for name, files in find_splits(reading.path, reading.stated).items():
        own = [read_table(file, reading, summary, is_first=not tables and file == files[0]) for file in files]
        if tables and not reading.splits and _lacks_labels(own[0], reading.label):
            summary.warnings.append(f"{name} has no labels, so the test rows are a part of the training file.")
        else:
            tables += own
            summary.add_split(name, sum(map(len, own)))
    return tables


def _lacks_labels(table: Table, label: str | None) -> bool:
    """Returns whether a test file is unlabelled. Competitions drop the column or empty it, and hubs fill in -1."""
    return label is not None and (label not in table or table.words(label).is_in(["", "-1"]).all())


def _list_domains(reading: Reading, summary: Summary) -> list[Table]:
    """Lists images that are laid out as `domain/class/photo.jpg`, as one table for each split."""
    tables = []
    for name, rows in images_by_domain(reading.path.absolute(), reading.stated, summary).items():
        frame = pl.DataFrame(rows, ["image", "label", "folder"], orient="row")
        tables.append(Table(reading.path / name, frame, pl.Series(range(1, len(rows) + 1))))
        summary.add_split(name, len(rows))
    return tables


def _image_paths(table: Table, column: str) -> list[Path]:
    paths = [table.path.parent / each.strip().replace("\\", "/") for each in table.texts(column)]
    is_file = pl.Series(map(os.path.isfile, paths))  # Unlike Path's method, it takes text of any length.
    table.refuse(column, ~is_file, f"which is no file. Paths start from {table.path.parent}")
    return paths
