"""Data for the examples: scikit-learn's digits as ordinary PyTorch data sets."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset


def digits(part: slice, classes: range = range(10)) -> TensorDataset:
    x, y = (torch.tensor(array[part]) for array in load_digits(return_X_y=True))
    chosen = torch.isin(y, torch.tensor(classes))
    dataset = TensorDataset(x[chosen].float() / 16, y[chosen])
    dataset.targets = y[chosen].tolist()
    return dataset


TRAIN, TEST = digits(slice(1400)), digits(slice(1400, None))
TESTS = [digits(slice(1400, None), range(first, first + 2)) for first in range(0, 10, 2)]
TASKS = [digits(slice(1400), range(first, first + 2)) for first in range(0, 10, 2)]
