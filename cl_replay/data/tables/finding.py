"""Which files are tables, and which of them make up each split."""

import re
from pathlib import Path
from typing import Any

from cl_replay.data.readers.reading import choose_splits, role_of
from cl_replay.errors import require

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson", *WORKBOOKS)


def suffix_of(path: Path) -> str:
    """Such as `.csv` for `rows.CSV.gz`."""
    return Path(re.sub(r"\.(gz|bz2|xz|zip)$", "", path.name.lower())).suffix


def is_table(path: Path, has_label: bool = False) -> bool:
    """A folder of class folders stays one, whatever lies beside them, until a label column is named."""
    if not path.is_dir():
        return suffix_of(path) in (*SUFFIXES, ".json") or (has_label and suffix_of(path) == ".txt")
    has_folders = any(each.is_dir() for each in path.glob("[!.]*"))
    return (has_label or not has_folders) and bool(_tables(path, "*"))


def find_splits(path: Path, stated: list[Any]) -> dict[str, list[Path]]:
    """The files of the training split and then of any test split, by a pattern that finds them again."""
    folder = path if path.is_dir() else path.parent
    if stated:
        splits = {str(name): _tables(folder, str(name)) for name in stated}
        require(all(splits.values()), f"data.splits: one of {', '.join(splits)} is no table in {folder}")
        files = [file.resolve() for own in splits.values() for file in own]
        require(len(set(files)) == len(files) >= len(stated), "data.splits: train and test are one file")
        require(path.is_dir() or path.resolve() in files, f"data.splits must name {path.name}, or give its folder")
        return splits
    if not path.is_dir():
        return {path.name: [path]}
    # Shards have names that differ only in their numbers.
    shards: dict[str, list[Path]] = {}
    for file in _tables(path, "*"):
        shards.setdefault(re.sub(r"\d+", "*", file.relative_to(path).as_posix()), []).append(file)
    splits = {name if own[1:] else own[0].relative_to(path).as_posix(): own for name, own in shards.items()}
    names = list(filter(role_of, splits)) or list(splits)
    return {name: splits[name] for name in (choose_splits(path, names) if len(splits) > 1 else names)}


def _tables(folder: Path, pattern: str) -> list[Path]:
    """Those that the pattern names, and those in the folders that it names."""
    named = folder / Path(pattern).expanduser()
    if named.is_file():
        return [named]
    found = [named] if named.is_dir() or Path(pattern).is_absolute() else list(folder.glob(pattern))
    files = (file for each in found for file in (each.glob("*") if each.is_dir() else [each]))
    return sorted(
        x for x in files if suffix_of(x) in SUFFIXES and x.is_file() and not x.name.startswith((".", "~"))
    )
