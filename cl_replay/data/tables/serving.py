"""Turns raw rows or texts into a model's input, and its scores into answers.

`cl-replay export` writes a copy of this file beside the model, with that model's classes and encoding at its end.
It needs NumPy, and for texts the library tokenizers.
"""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np

CLASSES: list[str] = []
ENCODING: dict[str, Any] = {}
MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n"]
PADDING = -1
RARE = 0.25
"""A spelling counts as a typing slip if it occurs at most this many times as often as the usual spelling."""


def encode(rows: Iterable[Any]) -> np.ndarray:
    """Returns a batch of inputs for the exported model.

    Args:
        rows: For a model of a table, a dict for each row that maps the columns' names to their values. For a model
            of texts, the texts.
    """
    if "tokenizer" in ENCODING:
        tokens = [each.ids for each in _tokenizer().encode_batch(list(rows))]
        length = max(2, *map(len, tokens))
        return np.array([own + [PADDING] * (length - len(own)) for own in tokens], np.int32)
    return np.array([_inputs({name.strip().casefold(): x for name, x in row.items()}) for row in rows], np.float32)


def answers(scores: Any) -> list[tuple[str, float]]:
    """Returns the likeliest class and its probability for each row.

    Args:
        scores: The exported model's output for a batch, as a tensor or an array.
    """
    scores = np.asarray(scores, np.float64)
    probabilities = 1 / np.exp(scores - scores.max(1, keepdims=True)).sum(1)
    return [(CLASSES[best], float(p)) for best, p in zip(scores.argmax(1), probabilities, strict=True)]


def loose(name: str) -> str:
    """Returns a form that is equal for names that differ only in case, spaces, hyphens, zeros or a final stop."""
    name = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r"^0+(?=\d)|\.0*$", "", re.sub(r"(?<=\w)[-_\s]+(?=\w)", " ", name))


def respellings(counts: Mapping[str, int], known: Collection[str]) -> dict[str, str]:
    """Maps each new name that looks like a misspelling to the name that was meant.

    The two must have the same `loose` form, and only one name may qualify. It qualifies if it is far commoner in
    `counts`, or if it is `known` and does not occur there at all.
    """
    alike = defaultdict(list)
    for name in {*known, *counts}:
        alike[loose(name)].append(name)
    found = {}
    for name in counts.keys() - set(known):
        usual = [other for other in alike[loose(name)] if counts[name] <= RARE * counts.get(other, np.inf)]
        if len(usual) == 1:
            found[name] = usual[0]
    return found


def _inputs(row: dict[str, Any]) -> list[float]:
    texts: dict[str, str] = {}
    for column, categories in _categories().items():
        cell = row[column.casefold()]
        text = unicodedata.normalize("NFC", "" if cell is None or cell != cell else str(cell).strip())
        texts[column] = text if text in categories else respellings({text: 1}, categories).get(text, text)
    return [_input(texts[column], *how) for column, *how in ENCODING["inputs"]]


def _input(text: str, kind: str, *values: Any) -> float:
    if kind == "is":
        return text == values[0]
    if text.lower() in MISSING:
        return kind == "missing"
    return kind == "number" and (float(text) - values[0]) / values[1]


@cache
def _categories() -> dict[str, set[str]]:
    """Returns the categories of each column. A column of numbers has none."""
    found: dict[str, set[str]] = {}
    for column, kind, *values in ENCODING["inputs"]:
        own = found.setdefault(column, set())
        if kind == "is":
            # A value that was constant at first has no input, and must not be taken for one that has.
            own |= {values[0], ENCODING["constants"].get(column, values[0])}
    return found


@cache
def _tokenizer() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(json.dumps(ENCODING["tokenizer"]))
