"""What a user can state about a source, and what each kind of reader makes of one."""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cl_replay.errors import require, require_choice

ROLES = {
    "train": ("train", "training", "trn"),
    "test": ("test", "testing", "tst"),
    "validation": ("val", "valid", "validation", "eval", "evaluation", "dev", "holdout"),
}
ROLE_WORDS = {word for words in ROLES.values() for word in words}
USE_A_DATASET = "Any other kind of data works through a PyTorch Dataset, named by its import path as data.source"


class Form(NamedTuple):
    """Of the samples that a model was trained on. `axes` are those of its source's arrays."""

    shape: list[int]
    dtype: str
    axes: str | None


@dataclass(frozen=True)
class Reading:
    """The settings of `TaskStream` with these names."""

    image_size: int | None = None
    splits: dict[str, Any] | None = None
    axes: str | None = None
    source_args: dict[str, Any] | None = None
    fields: Sequence[int | str] | None = None
    like: Form | None = None
    """For a model that has been trained: the form to read samples into."""
    lazy: bool | None = None
    test_transform: Any = None
    """As `Transforms`."""
    encoding: dict[str, Any] | None = None
    """For a model that has been trained on a table: how it reads a row."""

    def __post_init__(self) -> None:
        for role in self.splits or {}:
            require_choice("data.splits", role, ["train", "test"])
        require(self.splits is None or "train" in self.splits, "data.splits must name train, and may name test")
        require(self.fields is None or len(self.fields) == 2, "data.fields names two: the input and the label")

    @property
    def stated(self) -> list[Any]:
        """What `splits` says of the training split, and then of any test split."""
        return [self.splits[role] for role in ROLES if self.splits and role in self.splits]


@dataclass
class Split:
    name: str
    """What the source calls it."""
    x: Any
    """An array, or `ImageFiles`."""
    y: np.ndarray


@dataclass
class Raw:
    """The training split, and then the test split if there is one."""

    splits: list[Split]
    class_names: dict[int, str] = field(default_factory=dict)
    """By label."""
    axes: str | None = None
    """Where the reader knows them."""
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def leave_out(self, what: str, names: Iterable[str], used: Container[str]) -> list[str]:
        """Notes and returns those of a source's `names` that are not used."""
        if unused := [name for name in names if name not in used]:
            self.left_out.append(f"{what} {listed(unused)}")
        return unused


def require_unset(settings: object, source: object, *names: str) -> None:
    """Refuses any of these settings, which reading `source` would ignore."""
    for name in names:
        require(not getattr(settings, name), f"data.{name} has no meaning for {source}: unset it")


def role_of(name: str) -> str | None:
    """Such as `train` for `Training`, `seg_train`, `trainSet` or `train2017`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [word.removesuffix("set").removesuffix("data") for word in words]
    roles = [role for role, spellings in ROLES.items() if any(word in spellings for word in words)]
    return roles[0] if len(roles) == 1 else None


def splits_beside(path: Path) -> list[str]:
    """For the file or folder of a training split, the test and validation splits that lie next to it."""
    if role_of(path.name) != "train":
        return []
    names = (other.name for other in path.absolute().parent.glob("*") if other.suffix == path.suffix)
    return sorted(name for name in names if role_of(name) in ("test", "validation"))


def unread_beside(path: Path) -> list[str]:
    """Warns of a test split that lies next to a source which is read alone."""
    if not (others := splits_beside(path)):
        return []
    return [
        f"{listed(others)} beside {path.name} is not read, and the test set is a part of {path.name}. "
        "To test on it, give one source that holds both."
    ]


def require_one_spelling(names: Iterable[str], what: str) -> None:
    spellings: dict[str, str] = {}
    for name in names:
        other = spellings.setdefault(name.casefold(), name)
        require(other == name, f"{what} {other!r} and {name!r} differ only in case: spell them alike")


def choose_splits(where: str, names: Sequence[str]) -> list[str]:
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


def listed(names: Iterable[object], most: int = 8) -> str:
    """For a message, which must stay short whatever the source holds."""
    texts = [str(name) for name in names]
    shown = ", ".join(text if len(text) <= 40 else f"{text[:37]}..." for text in texts[:most])
    return f"{shown} and {len(texts) - most:,} more" if len(texts) > most else shown or "nothing"
