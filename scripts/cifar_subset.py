"""Save the first images of the first classes of CIFAR-100 as an .npz file, for `--data.source`."""

import argparse
from pathlib import Path

import numpy as np
import torch

from cl_replay.data import TaskStream


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--cifar", default="cifar100", help="the source of CIFAR-100")
    parser.add_argument("--classes", type=int, default=25)
    parser.add_argument("--train", type=int, default=100, help="training images of each class")
    parser.add_argument("--test", type=int, default=100, help="test images of each class")
    args = parser.parse_args()
    source = TaskStream(args.cifar).read()
    arrays = {"classes": np.array(source.names[: args.classes])}
    for split, (x, y) in zip(("train", "test"), source.halves(), strict=True):
        rows = torch.cat(
            [(y == label).nonzero().flatten()[: getattr(args, split)] for label in range(args.classes)]
        )
        arrays |= {f"x_{split}": x[rows].numpy(), f"y_{split}": y[rows].numpy()}
    np.savez(args.output, **arrays)


if __name__ == "__main__":
    main()
