"""Reading a whole data set, by name or from a path."""

import socket
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cl_replay.data import storage
from cl_replay.data.arrays import as_labels, as_samples, read_npz
from cl_replay.data.image_folder import read_image_folder
from cl_replay.errors import UsageError, require
from cl_replay.limits import MAX_CLASSES

TORCHVISION = {"cifar100": "CIFAR100", "cifar10": "CIFAR10", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
NAMES = ("digits", *TORCHVISION)
KEYS = ("x_train", "y_train", "x_test", "y_test", "x_val", "y_val", "x", "y", "classes")
DOWNLOAD_PATIENCE_SECONDS = 60

Label = int | str


@dataclass
class Source:
    """Samples as `(N, C, H, W)` or `(N, features)`, and labels as positions in `classes`."""

    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor
    classes: list[Label]
    names: list[str]


def known_name(source: str) -> str | None:
    """`CIFAR-100` and `FashionMNIST` are names too. To mean a folder called `mnist`, write `./mnist`."""
    letters = source.lower().replace("-", "").replace("_", "")
    return next((name for name in NAMES if name.replace("-", "") == letters), None)


def load_source(source: str, image_size: int | None = None) -> Source:
    name, path = known_name(source), Path(source).expanduser()
    if not name and path.is_dir():
        return _from_arrays(source, read_image_folder(path, image_size))
    require(name or path.is_file(), f"data.source: {source!r} is not a file, a folder or one of {', '.join(NAMES)}")
    require(image_size is None, f"data.image_size is for image folders, and {source} is not one")
    if name:
        return _from_arrays(source, _digits() if name == "digits" else _torchvision(TORCHVISION[name]))
    arrays, found = read_npz(path, KEYS)
    if "x_test" not in arrays:
        arrays |= {f"{part}_test": arrays[f"{part}_val"] for part in "xy" if f"{part}_val" in arrays}
    missing = [key for key in (KEYS[:4] if "x_train" in arrays or "x" not in arrays else "xy") if key not in arrays]
    require(not missing, f"{source} lacks {', '.join(missing)}; it holds {', '.join(found) or 'nothing'}")
    return _from_arrays(source, arrays)


def _from_arrays(source: str, arrays: dict[str, np.ndarray]) -> Source:
    splits = ("_train", "_test") if "x_train" in arrays else ("",)
    xs = as_samples({f"{source}: x{split}": arrays[f"x{split}"] for split in splits})
    ys = [as_labels(f"{source}: y{s}", arrays[f"y{s}"], len(x)) for s, x in zip(splits, xs, strict=True)]
    shapes = [tuple(x.shape[1:]) for x in xs]
    require(
        shapes[0] == shapes[-1], f"{source}: x_train holds samples of shape {shapes[0]}, x_test of {shapes[-1]}"
    )
    unique = np.unique(ys[0])
    require(len(unique) <= MAX_CLASSES, f"{source} has {len(unique):,} classes; the limit is {MAX_CLASSES:,}")
    classes = unique.tolist()
    strangers = sorted(set(np.unique(ys[-1]).tolist()) - set(classes))
    require(not strangers, f"{source}: the test set has classes that the training set lacks: {strangers[:5]}")
    names = [str(label) for label in classes]
    if "classes" in arrays and unique.dtype.kind == "i":
        given = arrays["classes"].astype(str).flatten()
        if unique[0] >= 0 and unique[-1] < len(given):
            names = given[unique].tolist()
        elif len(given) == len(unique):
            names = given.tolist()
    labels = [torch.from_numpy(np.searchsorted(unique, y)) for y in ys]
    if len(splits) == 2:
        return Source(xs[0], labels[0], xs[1], labels[1], classes, names)
    train, test = _own_split(source, labels[0], names)
    return Source(
        storage.select(xs[0], train), labels[0][train], storage.select(xs[0], test), labels[0][test], classes, names
    )


def _own_split(source: str, y: Tensor, names: list[str]) -> tuple[Tensor, Tensor]:
    """Every fifth sample of a class is for testing, or the last of a smaller class. No seed changes this."""
    test = torch.zeros(len(y), dtype=torch.bool)
    for name, rows in zip(names, y.argsort(stable=True).split(y.bincount().tolist()), strict=True):
        require(len(rows) > 1, f"{source}: class {name} has one sample, too few to train and test on")
        test[rows[min(4, len(rows) - 1) :: 5]] = True
    return (~test).nonzero().flatten(), test.nonzero().flatten()


def _digits() -> dict[str, np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return {"x": np.round(digits.images * 255 / 16).astype(np.uint8), "y": digits.target}


def _torchvision(name: str) -> dict[str, np.ndarray]:
    from torchvision import datasets

    arrays, patience = {}, socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_PATIENCE_SECONDS)  # torchvision would wait for ever.
    try:
        for split in ("train", "test"):
            dataset = getattr(datasets, name)(storage.data_folder(), train=split == "train", download=True)
            arrays[f"x_{split}"] = torch.as_tensor(dataset.data).numpy()
            arrays[f"y_{split}"] = torch.as_tensor(dataset.targets).numpy()
    except Exception as error:
        raise UsageError(
            f"cannot download or read {name} in {storage.data_folder()} ({error}). "
            "Set CL_REPLAY_DATA to a folder that has it, or give an .npz file as data.source"
        ) from error
    finally:
        socket.setdefaulttimeout(patience)
    return {**arrays, "classes": np.array(dataset.classes)}
