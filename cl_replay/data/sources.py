"""Reading a whole data set, by name or from a file."""

import os
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs
import torch
from torch import Tensor

from cl_replay.errors import UsageError, require

TORCHVISION = {
    "cifar100": "CIFAR100",
    "cifar10": "CIFAR10",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
}
NAMES = ("digits", *TORCHVISION)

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


def data_folder() -> Path:
    return Path(os.environ.get("CL_REPLAY_DATA") or platformdirs.user_cache_dir("cl_replay")).expanduser()


def load_source(source: str) -> Source:
    name = source.lower().replace("_", "-")
    if name == "digits":
        return _from_arrays(source, _digits())
    if name in TORCHVISION:
        return _from_arrays(source, _torchvision(TORCHVISION[name]))
    path = Path(source).expanduser()
    require(path.is_file(), f"data.source: {source!r} is neither a file nor one of {', '.join(NAMES)}")
    return _from_arrays(source, read_npz(path))


def read_npz(path: Path) -> dict[str, np.ndarray]:
    require(zipfile.is_zipfile(path), f"{path} is not a whole .npz file")
    try:
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except (ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read {path}, which must hold arrays of numbers or strings: {error}") from error


def read_samples(path: Path) -> Tensor:
    """Unlabelled samples, from an .npy file or the array `x` or `x_test` of an .npz file."""
    require(path.is_file(), f"there is no file at {path}")
    if path.suffix.lower() == ".npy":
        try:
            return as_samples(str(path), np.load(path, allow_pickle=False))
        except (ValueError, EOFError) as error:
            raise UsageError(f"cannot read {path}: {error}") from error
    arrays = read_npz(path)
    key = "x" if "x" in arrays else "x_test"
    require(key in arrays, f"{path} needs an array named x; it holds {', '.join(arrays)}")
    return as_samples(f"{path}: {key}", arrays[key])


def as_samples(where: str, x: np.ndarray) -> Tensor:
    """Feature vectors as they are and images with channels first, in uint8 or else float32."""
    require(x.dtype.kind in "buif", f"{where} must hold numbers, not {x.dtype}")
    require(2 <= x.ndim <= 4 and x.size, f"{where} must hold images or feature vectors, not shape {x.shape}")
    if x.ndim == 3:
        x = x[:, None]
    elif x.ndim == 4:
        first, last = x.shape[1] <= 4, x.shape[3] <= 4
        require(first != last, f"{where}: cannot tell which axis of {x.shape} holds the channels (1 to 4)")
        x = x.transpose(0, 3, 1, 2) if last else x
    if x.dtype.kind == "f":
        require(np.isfinite(x).all(), f"{where} holds NaN or infinity")
    fits_bytes = x.dtype == np.uint8 or (x.dtype.kind != "f" and x.min() >= 0 and x.max() <= 255)
    return torch.from_numpy(x.astype(np.uint8 if fits_bytes else np.float32, copy=False))


def _as_labels(where: str, y: np.ndarray, count: int) -> np.ndarray:
    require(y.shape in ((count,), (count, 1)), f"{where} needs {count} labels, one a sample, not shape {y.shape}")
    y = y.reshape(count)
    if y.dtype.kind in "SU":
        return np.char.decode(y) if y.dtype.kind == "S" else y
    require(y.dtype.kind in "buif" and (y % 1 == 0).all(), f"{where} must hold whole numbers or strings")
    return y.astype(np.int64)


def _from_arrays(source: str, arrays: dict[str, np.ndarray]) -> Source:
    missing = [key for key in ("x_train", "y_train", "x_test", "y_test") if key not in arrays]
    require(not missing, f"{source} lacks {', '.join(missing)}; it holds {', '.join(arrays) or 'nothing'}")
    x_train, x_test = (as_samples(f"{source}: {key}", arrays[key]) for key in ("x_train", "x_test"))
    require(
        x_train.shape[1:] == x_test.shape[1:] and x_train.dtype == x_test.dtype,
        f"{source}: x_train holds {x_train.dtype} samples of shape {tuple(x_train.shape[1:])}, "
        f"but x_test {x_test.dtype} of shape {tuple(x_test.shape[1:])}",
    )
    y_train = _as_labels(f"{source}: y_train", arrays["y_train"], len(x_train))
    y_test = _as_labels(f"{source}: y_test", arrays["y_test"], len(x_test))
    unique = np.unique(y_train)
    classes = unique.tolist()
    strangers = sorted(set(y_test.tolist()) - set(classes))
    require(not strangers, f"{source}: y_test has classes that y_train lacks: {strangers[:5]}")
    names = [str(label) for label in classes]
    if "classes" in arrays and unique.dtype.kind == "i":
        given = arrays["classes"].astype(str).flatten()
        if unique[0] >= 0 and unique[-1] < len(given):
            names = given[unique].tolist()
        elif len(given) == len(unique):
            names = given.tolist()
    train, test = (torch.from_numpy(np.searchsorted(unique, y)) for y in (y_train, y_test))
    return Source(x_train, train, x_test, test, classes, names)


def _digits() -> dict[str, np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = np.round(digits.images * 255 / 16).astype(np.uint8), digits.target
    # The set has no split of its own: every fifth sample of a class is for testing.
    test = np.zeros(len(y), dtype=bool)
    for label in np.unique(y):
        test[np.flatnonzero(y == label)[4::5]] = True
    return {"x_train": x[~test], "y_train": y[~test], "x_test": x[test], "y_test": y[test]}


def _torchvision(name: str) -> dict[str, np.ndarray]:
    from torchvision import datasets

    arrays = {}
    for split in ("train", "test"):
        try:
            dataset = getattr(datasets, name)(data_folder(), train=split == "train", download=True)
        except (OSError, RuntimeError) as error:
            raise UsageError(
                f"cannot download {name} into {data_folder()} ({error}). "
                "Set CL_REPLAY_DATA to a folder that has it, or give an .npz file as data.source"
            ) from error
        arrays[f"x_{split}"] = torch.as_tensor(dataset.data).numpy()
        arrays[f"y_{split}"] = torch.as_tensor(dataset.targets).numpy()
    return {**arrays, "classes": np.array(dataset.classes)}
