"""A table's column of texts as tokens."""

import json
from itertools import chain
from typing import Any

import numpy as np
import polars as pl
import torch
from more_itertools import chunked
from torch import Tensor

from cl_replay.data import storage
from cl_replay.data.summary import Summary
from cl_replay.models.text import PADDING, import_library

TEXTS_AT_ONCE = 4096


class Texts:
    """A column of texts, with the methods of `Features`. Its encoding holds the backbone's `tokenizer`."""

    def __init__(self, texts: pl.Series, summary: Summary) -> None:
        self.frame, self.summary, self._is_cut = texts.to_frame("text"), summary, np.zeros(len(texts), bool)

    def encode(self, encoding: dict[str, Any], rows: Tensor) -> Tensor:
        tokenizer = import_library("tokenizers").Tokenizer.from_str(json.dumps(encoding["tokenizer"]))
        x = storage.allocate([len(rows), tokenizer.truncation["max_length"]], np.dtype(np.int32))
        x[:] = PADDING
        batches = chunked(self.frame["text"][rows.numpy()], TEXTS_AT_ONCE)
        for place, found in enumerate(chain.from_iterable(map(tokenizer.encode_batch, batches))):
            x[place, : len(found)], self._is_cut[rows[place]] = found.ids, bool(found.overflowing)
        return torch.from_numpy(x)

    def remark(self, encoding: dict[str, Any], is_for_training: bool = True) -> None:
        if count := self._is_cut.sum():
            length = encoding["tokenizer"]["truncation"]["max_length"]
            self.summary.warnings.append(
                f"{count:,} of {len(self.frame):,} texts were cut short, to {length} tokens."
            )
