"""Tables as a whole source. Its samples are row numbers until the training rows have fixed the encoding."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from cl_replay.common.hashing import sha256
from cl_replay.common.limits import MAX_TASKS
from cl_replay.data import storage
from cl_replay.data.readers.axes import TOKENS
from cl_replay.data.readers.domain_folders import images_by_domain
from cl_replay.data.readers.reading import Raw, Reading, choose_splits, listed, require_one_spelling, unread_beside
from cl_replay.data.sources import Label, Source, own_split
from cl_replay.data.stream import fingerprint
from cl_replay.data.summary import Remarks, Summary
from cl_replay.data.tables.features import Features
from cl_replay.data.tables.inputs import Images, Inputs, Texts, read_inputs
from cl_replay.data.tables.settings import BY_FOLDER, Encoding, TableSettings, split_tables, tables_in
from cl_replay.data.tables.table import Table, plain_words
from cl_replay.data.tasks import Samples, Task
from cl_replay.errors import require


@dataclass
class TableSource(Source):
    inputs: Inputs
    ids: pl.Series | None
    encoding: Encoding | None
    """Where a trained model has fixed it."""
    checksum: str

    @property
    def fingerprint(self) -> str:
        return self.checksum

    def encoded(self, tasks: list[Task], first_alone: bool, tokenizer: Callable[[], Any]) -> list[Task]:
        """The tasks with samples in place of row numbers. Unless `encoding` is fixed, it is fitted here."""
        inputs, fitted = self.inputs, tasks[:1] if first_alone else tasks
        if self.encoding is None and isinstance(inputs, Features):
            place = {label: number for number, label in enumerate(self.classes)}
            labels = [torch.tensor([place[each] for each in task.classes])[task.train.y] for task in fitted]
            self.encoding = inputs.fit(
                torch.cat([task.train.x for task in fitted]), torch.cat(labels), self.summary
            )
        elif self.encoding is None and isinstance(inputs, Texts):
            self.encoding = {"tokenizer": tokenizer()}
        splits = [task.train.x for task in tasks], [task.test.x for task in tasks]
        xs = inputs.encode(self.encoding or {}, [torch.cat(rows) for rows in splits], self.summary)
        trains, tests = (storage.divide(x, list(map(len, rows))) for x, rows in zip(xs, splits, strict=True))
        return [
            replace(
                task,
                train=Samples(train, task.train.y),
                test=Samples(test, task.test.y),
                ids=None if self.ids is None else self.ids.gather(task.train.x.numpy()).to_list(),
                test_ids=None if self.ids is None else self.ids.gather(task.test.x.numpy()).to_list(),
            )
            for task, train, test in zip(tasks, trains, tests, strict=True)
        ]


def load_tables(path: Path, settings: TableSettings, reading: Reading) -> TableSource:
    raw = Raw([])
    if settings.is_table(path):
        files = _files(path, reading.stated, raw)
        tables = [Table.read(file, settings, file == files[0] and not reading.encoding) for file in files]
        content = [sha256([file]) for file in files]
    else:
        tables, settings = _domain_tables(path, settings, reading, raw)
        content = [table.frame.drop("image").rows() for table in tables]  # type: ignore[misc]
    require(
        settings.label, f"say which column holds the classes: data.label, of {listed(tables[0].frame.columns, 30)}"
    )
    labels = pl.concat([table.labels(str(settings.label)) for table in tables])
    names = _sorted(labels.unique().to_list())
    require_one_spelling(names, f"{path}: the labels")
    require(len(names) > 1 or reading.like, f"{path} has one class, {names[0]!r}, so any model is always right")
    inputs = read_inputs(tables, settings, reading, raw)
    y, trained = _positions(labels, names), len(tables[0])
    task_names, tasks = _tasks(tables, settings, raw)
    train, test = torch.arange(trained), torch.arange(trained, len(y))
    split_names = [table.path.name for table in tables]
    if len(tables) == 1:
        split_names.append(f"every fifth row of each class{' in each task' if task_names else ''}")
        train, test = own_split((tasks * len(names) + y).unique(return_inverse=True)[1])
    if not reading.like:
        strangers = [names[label] for label in (y[train].bincount(minlength=len(names)) == 0).nonzero()]
        require(not strangers, f"{path}: the test set has classes that the training set lacks: {listed(strangers)}")
    identities = pl.Series(inputs.identities())
    if copies := identities.gather(test.numpy()).is_in(identities.gather(train.numpy()).implode()).sum():
        raw.notes.append(f"{copies:,} of the {len(test):,} test samples equal a training sample.")
    axes = inputs.axes if isinstance(inputs, Images) else TOKENS if isinstance(inputs, Texts) else "NF"
    are_numbers = all(name.isascii() and name.isdecimal() and str(int(name)) == name for name in names)
    classes: list[Label] = [int(name) if are_numbers else name for name in names]
    return TableSource(
        *(train, y[train], test, y[test], classes, names),
        Summary.of(split_names, [len(train), len(test)], names, axes, raw),
        inputs=inputs,
        ids=pl.concat([table.words(settings.id, "id") for table in tables]) if settings.id else None,
        encoding=reading.encoding,
        checksum=fingerprint([inputs.pixels] if isinstance(inputs, Images) else [], repr(content)),
        task_names=task_names,
        tasks=(tasks[train], tasks[test]),
    )


def task_values(table: Table, settings: TableSettings) -> pl.Series:
    """The name of each row's task."""
    name = str(settings.task_by)
    if settings.task_period:
        return table.periods(name, settings.task_period, settings.date_format)
    values = table.words(name, "task_by")
    table.refuse(name, values == "", "so it belongs to no task")
    return values


def _tasks(tables: list[Table], settings: TableSettings, remarks: Remarks) -> tuple[list[str], Tensor]:
    """The tasks' names, and each row's task. A row of none has -1."""
    if not settings.task_by:
        return [], torch.zeros(sum(map(len, tables)), dtype=torch.long)
    values = [task_values(table, settings) for table in tables]
    found, every = values[0].unique(maintain_order=True).to_list(), pl.concat(values)
    require(
        len(found) <= MAX_TASKS,
        f"data.task_by gives {len(found):,} tasks, and the limit is {MAX_TASKS:,}. For dates, set data.task_period",
    )
    require_one_spelling(every.unique(maintain_order=True).to_list(), "the tasks")
    if settings.task_order is not None:
        names = plain_words(pl.Series([str(each) for each in settings.task_order], dtype=pl.String)).to_list()
        unknown = [name for name in names if name not in found]
        require(names and not unknown, f"data.task_order: no row has {listed(unknown)}; there are {listed(found)}")
        require(len(set(names)) == len(names), "data.task_order names a task twice")
    elif all(re.fullmatch(r"-?\d+(\.\d+)?|\d{4}[-/ ]?[QW]?\d\d?([-/]\d\d?)?", name) for name in found):
        names = _sorted(found)
    else:
        names = found
        remarks.notes.append("The tasks are in the order of their first rows. For another, set data.task_order.")
    tasks = _positions(every, names)
    if count := int((tasks < 0).sum()):
        others = listed(every.filter((tasks < 0).numpy()).unique(maintain_order=True))
        require(
            settings.task_order,
            f"{tables[-1].path.name} has rows of {others}, and no training row has. To leave those out, set "
            "data.task_order. To measure on them, use cl-replay test --input",
        )
        remarks.left_out.append(f"{count:,} rows of {others}")
    remarks.notes.insert(0, f"tasks by {settings.task_by}: {listed(names, 24)}")
    return names, tasks


def _sorted(names: list[str]) -> list[str]:
    """Numbers by their value, also within a name."""
    if all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in names):
        return sorted(names, key=lambda name: (float(name), name))
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def _positions(values: pl.Series, names: list[str]) -> Tensor:
    found = values.replace_strict(names, range(len(names)), default=-1, return_dtype=pl.Int64)
    return torch.from_numpy(np.array(found.to_numpy()))


def _files(path: Path, stated: list[Any], remarks: Remarks) -> list[Path]:
    folder = path if path.is_dir() else path.parent
    if stated:
        files = [folder / Path(str(name)).expanduser() for name in stated]
        require(len({file.resolve() for file in files}) == len(files), "data.splits: train and test are one file")
        require(
            path.is_dir() or path.resolve() == files[0].resolve(), f"data.splits must have {path.name} as train"
        )
    elif path.is_dir():
        names = [file.name for file in split_tables(path) or tables_in(path)]
        files = [path / name for name in choose_splits(str(path), names)]
    else:
        files = [path]
        remarks.warnings += unread_beside(path)
    if path.is_dir() and (unused := [file.name for file in tables_in(path) if file not in files]):
        remarks.left_out.append(f"the tables {listed(unused)}")
    return files


def _domain_tables(
    path: Path, settings: TableSettings, reading: Reading, remarks: Raw
) -> tuple[list[Table], TableSettings]:
    """`domain/class/photo.jpg`, as a table for each split."""
    others = [name for name in settings.given if name not in ("task_by", "task_order")]
    require(not others, f"data.{next(iter(others), '')} is for a table, and {path} is none: set it to null")
    require(
        path.is_dir() and settings.task_by == BY_FOLDER,
        f"{path} is no table. For folders such as DOMAIN/CLASS/photo.jpg, set data.task_by to {BY_FOLDER}",
    )
    tables = []
    for name, rows in images_by_domain(path.absolute(), reading.stated, remarks).items():
        frame = pl.DataFrame(rows, ["image", "label", BY_FOLDER], orient="row")
        tables.append(Table(path / name, frame, np.arange(1, len(rows) + 1)))
    return tables, replace(settings, label="label", image="image")
