"""What a user states about a table."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from cl_replay.data.readers.reading import role_of
from cl_replay.errors import require, require_choice

SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson")
SEPARATORS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";"}
BY_FOLDER = "folder"
Period = Literal["day", "week", "month", "quarter", "year"]
Encoding = dict[str, Any]
"""How a row becomes a sample, as JSON."""


@dataclass(frozen=True)
class TableSettings:
    """The settings of `TaskStream` with these names."""

    label: str | None = None
    text: str | None = None
    image: str | None = None
    features: list[str] | None = None
    ignore: list[str] | None = None
    categories: list[str] | None = None
    id: str | None = None
    task_by: str | None = None
    task_period: Period | None = None
    task_order: list[Any] | None = None
    date_format: str | None = None
    separator: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        inputs = [name for name in ("text", "image", "features", "categories") if getattr(self, name)]
        require(
            len(inputs) < 2 or not (self.text or self.image),
            f"a sample is a text, an image or features: keep one of data.{' and data.'.join(inputs)}",
        )
        for name, needed in (("task_period", "task_by"), ("task_order", "task_by"), ("date_format", "task_period")):
            require(getattr(self, name) is None or getattr(self, needed), f"data.{name} needs data.{needed}")
        if self.decimal is not None:
            require_choice("data.decimal", self.decimal, [".", ","])
        separator = SEPARATORS.get(self.separator or ",", self.separator or ",")
        require(len(separator.encode()) == 1, f"data.separator is one character, or tab, not {self.separator!r}")

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "TableSettings":
        return cls(**{each.name: settings.get(each.name) for each in fields(cls)})

    @property
    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

    def is_table(self, path: Path) -> bool:
        """A folder of class folders stays one, whatever lies beside them, until a label column is named."""
        if not path.is_dir():
            return path.suffix.lower() in SUFFIXES or (self.label is not None and path.suffix.lower() == ".txt")
        has_folders = any(each.is_dir() and not each.name.startswith(".") for each in path.iterdir())
        return bool(tables_in(path)) and (self.label is not None or not has_folders)


def tables_in(folder: Path) -> list[Path]:
    files = sorted(each for each in folder.iterdir() if each.suffix.lower() in SUFFIXES and each.is_file())
    return [file for file in files if not file.name.startswith(".")]


def split_tables(folder: Path) -> list[Path]:
    return [file for file in tables_in(folder) if role_of(file.stem)]
