"""A table's column of texts as tokens."""

import json
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from cl_replay.data import storage
from cl_replay.data.summary import Summary
from cl_replay.data.tables.table import Table
from cl_replay.models.text import PADDING, import_library

TEXTS_AT_ONCE = 4096


class Texts:
    """The encoding holds the `tokenizer`."""

    def __init__(self, tables: list[Table], name: str, summary: Summary) -> None:
        self.texts = pl.concat([table.column(name).cast(pl.String).fill_null("") for table in tables])
        self.summary, self._is_cut = summary, np.zeros(len(self.texts), bool)

    def identities(self) -> Tensor:
        return torch.tensor(self.texts.hash().to_numpy().view(np.int64))

    def encode(self, encoding: dict[str, Any], rows: Tensor) -> Tensor:
        tokenizer = import_library("tokenizers").Tokenizer.from_str(json.dumps(encoding["tokenizer"]))
        x = storage.allocate([len(rows), tokenizer.truncation["max_length"]], np.dtype(np.int32))
        x[:] = PADDING
        batches = (self.texts.gather(own.numpy()).to_list() for own in rows.split(TEXTS_AT_ONCE))
        for place, found in enumerate(each for texts in batches for each in tokenizer.encode_batch(texts)):
            x[place, : len(found)], self._is_cut[rows[place]] = found.ids, bool(found.overflowing)
        return torch.from_numpy(x)

    def remark(self, encoding: dict[str, Any], is_for_training: bool = True) -> None:
        if count := self._is_cut.sum():
            length = encoding["tokenizer"]["truncation"]["max_length"]
            self.summary.warnings.append(
                f"{count:,} of {len(self.texts):,} texts were cut short, to {length} tokens."
            )
        if count := (self.texts.str.strip_chars() == "").sum():
            self.summary.warnings.append(f"{count:,} texts are empty. They count as a text of no words.")
