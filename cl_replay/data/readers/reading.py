"""The settings that describe a source, and the rules by which the names of its splits are recognised."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from more_itertools import all_unique

from cl_replay.data.layout import Layout
from cl_replay.data.tables.serving import MISSING, loose
from cl_replay.errors import listed, require, require_choice

ROLES = {
    "train": ("train", "training", "trn"),
    "test": ("test", "testing", "tst"),
    "validation": ("val", "valid", "validation", "eval", "evaluation", "dev", "holdout"),
}
ROLE_WORDS = set(chain(*ROLES.values()))
NEEDS = {"task_period": "task_by", "task_order": "task_by", "date_format": "task_period", "test_transform": "lazy"}
"""Each of these settings has no effect without the other one."""
USE_A_DATASET = "Any other kind of data works through a PyTorch Dataset, named by its import path as data.source"


@dataclass(frozen=True)
class Reading:
    """The settings of `TaskStream` that say what to read, and how."""

    source: Any = "digits"
    benchmark: Any = None
    benchmark_args: dict[str, Any] | None = None
    splits: dict[str, Any] | None = None
    axes: str | None = None
    source_args: dict[str, Any] | None = None
    fields: Sequence[int | str] | None = None
    image_size: int | None = None
    lazy: bool | None = None
    test_transform: Any = None
    """A `Transforms` object, or None."""
    label: str | None = None
    text: str | None = None
    image: str | None = None
    features: list[str] | None = None
    ignore: list[str] | None = None
    categories: list[str] | None = None
    id: str | None = None
    task_by: str | None = None
    task_period: str | None = None
    task_order: list[Any] | None = None
    date_format: str | None = None
    separator: str | None = None
    decimal: str | None = None
    seed: int = field(default=0, repr=False)
    like: Layout | None = field(default=None, repr=False)
    """The layout of a trained model. If it is set, the samples are read into the form that this model takes."""
    encoding: dict[str, Any] | None = field(default=None, repr=False)
    """How a trained model reads a table's rows."""

    def __post_init__(self) -> None:
        if self.splits is not None:
            require(self.splits.keys() - {"test"} == {"train"}, "data.splits must name train, and may name test")
            require(all_unique(self.splits.values()), "data.splits names the same data for train and test")
        require(
            self.fields is None or len(self.fields) == 2,
            "data.fields must name two fields: the input and the label",
        )
        require(
            not (self.test_transform and self.image_size),
            "data.test_transform sets the size: unset data.image_size",
        )
        require_choice("data.decimal", self.decimal or ".", [".", ","])
        for name, needed in NEEDS.items():
            require(not getattr(self, name) or getattr(self, needed), f"data.{name} needs data.{needed}")

    @property
    def stated(self) -> list[Any]:
        """The values of `splits`: the training split's, and then the test split's if there is one."""
        return [self.splits[role] for role in ROLES if self.splits and role in self.splits]

    @property
    def path(self) -> Path:
        return Path(self.source).expanduser()

    @property
    def known_classes(self) -> set[str]:
        """The names of the trained model's classes."""
        return set(chain(*self.like.names)) if self.like else set()


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", text))


def require_distinct(names: Iterable[str], remedy: str) -> None:
    """Refuses names that differ only in their spelling."""
    spellings: dict[str, str] = {}
    for name in names:
        other = spellings.setdefault(loose(name), name)
        require(other == name, f"{other!r} and {name!r} look alike. {remedy}")


def require_no_gaps(labels: Collection[str], where: object) -> None:
    """Refuses a mark for a missing value, such as `NA`, among labels that are otherwise numbers."""
    words = [label for label in labels if not is_number(label)]
    if 0 < len(words) < len(labels):
        require(set(map(str.lower, words)).difference(MISSING), f"{where}: drop the rows labelled {words[0]!r}")


def role_of(name: str) -> str | None:
    """Returns the kind of split that a name suggests: `train` for `Training`, `seg_train` or `train2017`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    stems = {word.removesuffix("set").removesuffix("data") for word in words}
    roles = [role for role, spellings in ROLES.items() if stems.intersection(spellings)]
    return roles[0] if len(roles) == 1 else None


def choose_splits(where: object, names: Sequence[str]) -> list[str]:
    """Returns the name of the training split, and then that of the test split or else the validation split.

    If the names leave any doubt, it asks for `data.splits`.
    """
    train, test, validation = ([name for name in names if role_of(name) == role] for role in ROLES)
    chosen = train + (test or validation)
    require(
        len(train) == 1 and len(chosen) == min(2, len(names)),
        f"{where}: cannot tell which of {listed(names)} is for training and which for testing: "
        "set data.splits, such as {train: NAME, test: NAME}",
    )
    return chosen
