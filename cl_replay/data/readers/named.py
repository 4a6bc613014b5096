"""The data sets that `data.source` takes by name."""

import socket

import numpy as np

from cl_replay.data import storage
from cl_replay.data.readers.labelled import Part, array_source
from cl_replay.data.readers.reading import Reading
from cl_replay.data.source import Source
from cl_replay.data.summary import Summary
from cl_replay.errors import UsageError

NAMES = ("digits", "CIFAR100", "CIFAR10", "MNIST", "FashionMNIST")
DOWNLOAD_PATIENCE_SECONDS = 60


def known_name(source: str) -> str | None:
    """Returns the built-in data set that `source` names, or None.

    Case, hyphens and underscores do not matter. To mean a folder called `mnist`, write `./mnist`.
    """
    return {name.lower(): name for name in NAMES}.get(source.lower().replace("-", "").replace("_", ""))


def read_named(reading: Reading, summary: Summary) -> Source:
    if (name := str(known_name(reading.source))) == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return array_source([Part(name, np.round(digits.images * 255 / 16), digits.target)], {}, reading, summary)
    from torchvision import datasets

    parts, patience = [], socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_PATIENCE_SECONDS)  # torchvision would wait for ever.
    try:
        for split in ("train", "test"):
            dataset = getattr(datasets, name)(storage.data_folder(), train=split == "train", download=True)
            parts.append(Part(split, np.asarray(dataset.data), np.asarray(dataset.targets)))
    except Exception as error:
        raise UsageError(
            f"cannot download or read {reading.source} in {storage.data_folder()} ({error}). "
            "Set CL_REPLAY_DATA to a folder that has it, or give an .npz file as data.source"
        ) from error
    finally:
        socket.setdefaulttimeout(patience)
    return array_source(parts, dict(enumerate(dataset.classes)), reading, summary)
