"""Samples from outside a run's own data, read as its model takes them."""

from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.data import storage
from cl_replay.data.augment import pad
from cl_replay.data.layout import Layout
from cl_replay.data.readers.arrays import as_samples
from cl_replay.data.readers.axes import TOKENS, axes_like
from cl_replay.data.readers.folder_layout import is_image
from cl_replay.data.readers.image_folder import read_unlabelled
from cl_replay.data.readers.numpy_files import Npz, read_npy
from cl_replay.data.readers.reading import Raw, Reading, choose_splits, listed
from cl_replay.data.sources import load_labelled
from cl_replay.data.tables.settings import TableSettings, split_tables, tables_in
from cl_replay.data.transforms import Transforms
from cl_replay.errors import require

Settings = dict[str, Any]
"""Those of a run's data. They name a table's columns."""


@dataclass
class Inputs:
    x: Tensor
    warnings: list[str]
    names: dict[str, list[Any]] = field(default_factory=dict)
    """The columns that tell a user which sample is which."""
    labels: list[str] = field(default_factory=list)
    table: Any = None

    def without(self, classes: list[str]) -> "Inputs":
        stays = [label not in classes for label in self.labels]
        require(any(stays), "every row is of a retired class")
        x = storage.select(self.x, torch.tensor(stays).nonzero().flatten())
        names = {
            key: list(compress(own, stays)) for key, own in ({"sample": range(len(stays))} | self.names).items()
        }
        return Inputs(x, self.warnings, names, list(compress(self.labels, stays)))


def read_inputs(layout: Layout, settings: Settings, path: Path, is_labelled: bool = False) -> Inputs:
    require(path.exists(), f"there is no file or folder at {path}")
    is_table = TableSettings().is_table(path)
    require(is_table or not layout.encoding, f"the model was trained on a table's columns, and {path} is no table")
    if is_table:
        return read_table(layout, settings, path, is_labelled)
    reading = _reading(layout, settings)
    if is_labelled:
        x, labels, raw = load_labelled(str(path.absolute()), reading)
        found = Inputs(x, _remarks(raw), labels=labels)
    elif path.is_file() and not is_image(path):
        array = _read_array(path)
        axes = axes_like(array, layout.sample_form().shape, layout.axes)
        found = Inputs(as_samples({str(path): array}, axes, layout.dtype)[0][0], [])
    else:
        x, files, warnings = read_unlabelled(path, reading)
        if not reading.lazy:
            [x], _ = as_samples({str(path): x}, "NHWC" if x.ndim == 4 else "NHW", layout.dtype)
        found = Inputs(x, warnings, {"file": files})
    return _checked(found, layout, settings, path)


def read_table(layout: Layout, settings: Settings, path: Path, is_labelled: bool) -> Inputs:
    from cl_replay.data.tables.inputs import read_inputs as read_columns
    from cl_replay.data.tables.table import Table

    if path.is_dir():
        path /= choose_splits(str(path), [file.name for file in split_tables(path) or tables_in(path)])[-1]
    named, raw = TableSettings.of(settings), Raw([])
    table = Table.read(path, named)
    require(named.label or not is_labelled, "say which column holds the classes: data.label")
    labels = table.labels(str(named.label)).to_list() if is_labelled else []
    columns = read_columns([table], named, _reading(layout, settings), raw)
    [x] = columns.encode(layout.encoding or {}, [torch.arange(len(table))], raw)
    shown = [name for name in (named.id, named.text, named.image) if name and table.find(name)]
    names = {"row": table.row_numbers.tolist()} | {
        _heading(name): table.column(name).cast(str).to_list() for name in shown
    }
    warnings = [each for each in raw.warnings + raw.notes if not each.startswith("0 of")]
    return _checked(Inputs(x, warnings, names, labels, table), layout, settings, path)


def _heading(column: str) -> str:
    """A user's column must not take the place of one of ours."""
    return f"{column} (input)" if column in ("row", "sample", "prediction", "probability", "score") else column


def _reading(layout: Layout, settings: Settings) -> Reading:
    transform = Transforms(layout.test_transform, "data.test_transform") if layout.test_transform else None
    lazy = settings.get("lazy")
    return Reading(like=layout.sample_form(), lazy=lazy, test_transform=transform, encoding=layout.encoding)


def _remarks(raw: Raw) -> list[str]:
    return [*raw.warnings, *raw.notes, *(f"Left out: {each}." for each in raw.left_out)]


def _checked(found: Inputs, layout: Layout, settings: Settings, path: Path) -> Inputs:
    x = pad(found.x, settings.get("pad_to"))
    require(
        list(x.shape[1:]) == layout.shape and (x.dtype == torch.uint8) == (layout.dtype == str(torch.uint8)),
        f"{path} holds {x.dtype} samples of shape {list(x.shape[1:])}, "
        f"but the model was trained on {layout.dtype} of shape {layout.shape}",
    )
    if not (layout.encoding or layout.axes == TOKENS or (layout.scale is None and settings.get("benchmark"))):
        found.warnings += layout.training_scale().check(f"the input {path}", [x])
    return replace(found, x=x)


def _read_array(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    require(
        path.suffix.lower() == ".npz",
        f"--input takes a table, an image, a folder of them, or an .npy or .npz file, not {path}",
    )
    file = Npz(path)
    name = next(iter(file.members)) if len(file.members) == 1 else file.find("x", None) or file.find("x", "test")
    require(name, f"{path} needs an array named x; it holds {listed(file.members)}")
    return file.read(str(name))
