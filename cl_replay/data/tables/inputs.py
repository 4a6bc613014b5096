"""A table's input columns, of whichever kind, as samples."""

import json
import os
from collections.abc import Iterator

import numpy as np
import polars as pl
import torch
from torch import Tensor

from cl_replay.data import storage
from cl_replay.data.readers.arrays import as_samples
from cl_replay.data.readers.image_folder import read_files
from cl_replay.data.readers.reading import Reading, listed
from cl_replay.data.summary import Remarks
from cl_replay.data.tables.features import Features
from cl_replay.data.tables.settings import Encoding, TableSettings
from cl_replay.data.tables.table import Table
from cl_replay.errors import UsageError
from cl_replay.models.text import PADDING, import_library

TEXTS_AT_ONCE = 4096


class Texts:
    def __init__(self, tables: list[Table], name: str) -> None:
        self.name = name
        self.texts = pl.concat([table.column(name, "text").cast(pl.String).fill_null("") for table in tables])

    def encode(self, encoding: Encoding, parts: list[Tensor], remarks: Remarks) -> list[Tensor]:
        tokenizer = import_library("tokenizers", "huggingface").Tokenizer.from_str(
            json.dumps(encoding["tokenizer"])
        )
        width, cut = tokenizer.truncation["max_length"], 0

        def chunks(rows: Tensor) -> Iterator[Tensor]:
            nonlocal cut
            for own in rows.split(TEXTS_AT_ONCE):
                x = np.full((len(own), width), PADDING, np.int32)
                for row, found in enumerate(tokenizer.encode_batch(self.texts.gather(own.numpy()).to_list())):
                    x[row, : len(found)] = found.ids
                    cut += bool(found.overflowing)
                yield torch.from_numpy(x)

        samples = [storage.collect(chunks(rows), len(rows)) for rows in parts]
        (remarks.warnings if cut else remarks.notes).append(
            f"{cut:,} of {sum(map(len, parts)):,} texts were cut short, to {width} tokens."
        )
        if empty := (self.texts.str.strip_chars() == "").sum():
            remarks.warnings.append(f"In {empty:,} rows, {self.name} is empty. They count as a text of no words.")
        return samples

    def identities(self) -> np.ndarray:
        return self.texts.hash().to_numpy()


class Images:
    """Their paths start from the table's folder."""

    def __init__(self, tables: list[Table], name: str, reading: Reading, remarks: Remarks) -> None:
        paths = []
        for table in tables:
            names = table.column(name, "image").cast(pl.String).fill_null("").str.strip_chars()
            own = [table.path.parent / each.replace("\\", "/") for each in names]
            is_gone = pl.Series([not os.path.isfile(path) for path in own])  # noqa: PTH113 (Path raises on long text)
            table.refuse(name, is_gone, f"which is no file. Paths start from {table.path.parent}")
            paths += own
        pixels, self.axes, notes = read_files(paths, reading)
        remarks.notes += notes
        dtype = reading.like.dtype if reading.like else None
        self.pixels = pixels if reading.lazy else as_samples({name: pixels}, self.axes, dtype)[0][0]

    def encode(self, encoding: Encoding | None, parts: list[Tensor], remarks: Remarks) -> list[Tensor]:
        return [storage.select(self.pixels, rows) for rows in parts]

    def identities(self) -> np.ndarray:
        return np.array([hash(row.tobytes()) for row in storage.identities(self.pixels).numpy()])


Inputs = Features | Texts | Images


def read_inputs(tables: list[Table], settings: TableSettings, reading: Reading, remarks: Remarks) -> Inputs:
    """The columns of `reading.encoding`, if a model has fixed one."""
    encoding = reading.encoding
    if settings.image and not encoding:
        inputs: Inputs = Images(tables, settings.image, reading, remarks)
    elif not encoding and reading.like:
        raise UsageError("the model was not trained on a table's columns. For a column of images, set data.image")
    elif "tokenizer" in encoding if encoding else settings.text:
        inputs = Texts(tables, str(settings.text))
    elif encoding:
        return Features(tables, list(encoding["numbers"]), list(encoding["categories"]))
    else:
        return Features.chosen(tables, settings, remarks)
    table, ignored = tables[0], [] if reading.like else settings.ignore or []
    named = [settings.label, settings.text, settings.image, settings.id, settings.task_by]
    used = {table.find(name) for name in named if name} | {table.column(name, "ignore").name for name in ignored}
    if unused := [name for name in table.frame.columns if name not in used]:
        remarks.left_out.append(f"the columns {listed(name or '(unnamed)' for name in unused)}")
    return inputs
