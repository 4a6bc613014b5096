"""Recognises tables by their names, and finds the files that make up each split."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

from more_itertools import all_unique, map_reduce

from cl_replay.data.readers.reading import choose_splits, role_of
from cl_replay.errors import require

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson", *WORKBOOKS)


def suffix_of(path: Path) -> str:
    """Returns the suffix that tells a file's format, such as `.csv` for `rows.CSV.gz`."""
    return Path(re.sub(r"\.(gz|bz2|xz|zip)$", "", path.name.lower())).suffix


def is_table(path: Path, has_label: bool = False) -> bool:
    """Returns whether the path is a table or a folder of tables.

    A folder that has subfolders is taken for an image folder, even if it holds tables too, unless `data.label` is
    set.
    """
    if not path.is_dir():
        return suffix_of(path) in (*SUFFIXES, ".json") or (has_label and suffix_of(path) == ".txt")
    has_folders = any(each.is_dir() for each in path.glob("[!.]*"))
    return (has_label or not has_folders) and bool(_tables(path, "*"))


def find_splits(path: Path, stated: list[Any]) -> dict[str, list[Path]]:
    """Returns the files of the training split, and then those of any test split.

    Each split's key is a file name or a glob pattern, which finds the same files when it is given in `data.splits`.
    """
    if not path.is_dir():
        return {path.name: [path]}
    if stated:
        splits = {name: _tables(path, name) for name in map(str, stated)}
        require(all(splits.values()), f"data.splits: one of {', '.join(splits)} is no table in {path}")
        require(all_unique(chain(*splits.values()), Path.resolve), "data.splits: train and test are one file")
        return splits
    # Shards have names that differ only in their numbers.
    shards = map_reduce(_tables(path, "*"), lambda file: re.sub(r"\d+", "*", file.relative_to(path).as_posix()))
    splits = {name if own[1:] else own[0].relative_to(path).as_posix(): own for name, own in shards.items()}
    if len(splits) == 1:
        return splits
    return {name: splits[name] for name in choose_splits(path, list(filter(role_of, splits)) or list(splits))}


def _tables(folder: Path, pattern: str) -> list[Path]:
    """Returns the tables that the pattern matches, and those in the folders that it matches."""
    named = folder / Path(pattern).expanduser()
    if named.is_file():
        return [named]
    found = [named] if named.is_dir() or Path(pattern).is_absolute() else list(folder.glob(pattern))
    files = (file for each in found for file in (each.glob("*") if each.is_dir() else [each]))
    return sorted(
        x for x in files if suffix_of(x) in SUFFIXES and x.is_file() and not x.name.startswith((".", "~"))
    )
