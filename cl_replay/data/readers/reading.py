"""What a user can state about a source, and how the names of its splits are understood."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from cl_replay.data.layout import Layout
from cl_replay.data.tables.serving import loose
from cl_replay.errors import listed, require, require_choice

ROLES = {
    "train": ("train", "training", "trn"),
    "test": ("test", "testing", "tst"),
    "validation": ("val", "valid", "validation", "eval", "evaluation", "dev", "holdout"),
}
ROLE_WORDS = {word for words in ROLES.values() for word in words}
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
    """As `Transforms`."""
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
    """A trained model's, whose form the samples must get."""
    encoding: dict[str, Any] | None = field(default=None, repr=False)
    """How a trained model reads a table's rows."""

    def __post_init__(self) -> None:
        for role in self.splits or {}:
            require_choice("data.splits", role, ["train", "test"])
        require(self.splits is None or "train" in self.splits, "data.splits must name train, and may name test")
        require(self.fields is None or len(self.fields) == 2, "data.fields names two: the input and the label")
        require(self.image_size is None or self.image_size > 0, "data.image_size must be above 0")
        require(
            not (self.test_transform and self.image_size),
            "data.test_transform sets the size: unset data.image_size",
        )
        require_choice("data.decimal", self.decimal or ".", [".", ","])
        for name, needed in NEEDS.items():
            require(not getattr(self, name) or getattr(self, needed), f"data.{name} needs data.{needed}")

    @property
    def stated(self) -> list[Any]:
        """What `splits` says of the training split, and then of any test split."""
        return [self.splits[role] for role in ROLES if self.splits and role in self.splits]

    @property
    def path(self) -> Path:
        return Path(self.source).expanduser()


NEEDS = {"task_period": "task_by", "task_order": "task_by", "date_format": "task_period", "test_transform": "lazy"}


class Part(NamedTuple):
    """One split of a source, as a reader found it."""

    name: str
    x: Any
    """An array, or `ImageFiles`."""
    y: Any


class Raw(NamedTuple):
    """The training split, and then the test split if there is one."""

    parts: list[Part]
    class_names: dict[int, str] | None = None
    """By label."""
    axes: str | None = None
    """Where the reader knows them."""


def require_distinct(labels: Iterable[str], remedy: str) -> None:
    """Refuses labels that differ only in their spelling."""
    spellings: dict[str, str] = {}
    for label in labels:
        other = spellings.setdefault(loose(label), label)
        require(other == label, f"the labels {other!r} and {label!r} look alike. {remedy}")


def role_of(name: str) -> str | None:
    """Such as `train` for `Training`, `seg_train`, `trainSet` or `train2017`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [word.removesuffix("set").removesuffix("data") for word in words]
    roles = [role for role, spellings in ROLES.items() if any(word in spellings for word in words)]
    return roles[0] if len(roles) == 1 else None


def splits_beside(path: Path) -> list[str]:
    """For the file or folder of a training split, the test and validation splits that lie next to it."""
    others: Iterable[Path] = path.absolute().parent.glob(f"*{path.suffix}") if role_of(path.name) == "train" else ()
    return sorted(other.name for other in others if role_of(other.name) in ("test", "validation"))


def choose_splits(where: object, names: Sequence[str]) -> list[str]:
    """The training split, and the test split or else the validation split. Each must be beyond doubt."""
    by_role = {role: [name for name in names if role_of(name) == role] for role in ROLES}
    chosen = []
    for candidates in (by_role["train"], by_role["test"] or by_role["validation"]):
        plain = [name for name in candidates if name.lower() in ("train", "test", "val", "valid", "validation")]
        chosen += plain if len(plain) == 1 else candidates
    require(
        list(map(role_of, chosen)).count("train") == 1 and len(chosen) == min(2, len(names)),
        f"{where}: cannot tell which of {listed(names)} is for training and which for testing: "
        "set data.splits, such as {train: NAME, test: NAME}",
    )
    return chosen
