"""Folders of images whose top level names the tasks."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from cl_replay.data.readers.folder_layout import list_folders, subfolders
from cl_replay.data.readers.reading import ROLE_WORDS, choose_splits
from cl_replay.data.summary import Summary
from cl_replay.errors import require


def images_by_domain(root: Path, stated: list[Any], summary: Summary) -> dict[str, list[tuple[str, str, str]]]:
    """Lists each image's path, class and domain, under `train` and, if there is a test split, under `test`.

    The splits' folders may lie within each domain's folder, or the other way round.
    """
    outer = _outer_splits(root, stated, summary)
    splits: dict[str, list[tuple[str, str, str]]] = defaultdict(list)
    counts = set()
    for first, parent in enumerate([root / name for name in outer] or [root]):
        require(parent.is_dir(), f"data.splits: there is no folder {parent}")
        for domain in subfolders(parent):
            found = list_folders(domain, ["."] if outer else stated, summary)
            counts.add(len(found))
            for role, images in zip(("train", "test")[first:], found.values(), strict=False):
                splits[role] += [(str(path), label, domain.name) for path, label in images]
    require(len(counts) == 1, f"{root} needs a folder for each task, and all or none of them need a test split")
    return splits


def _outer_splits(root: Path, stated: list[Any], summary: Summary) -> list[str]:
    """Returns the names of the splits' folders if the domains' folders lie within them, and otherwise nothing."""
    names = [folder.name for folder in subfolders(root)]
    outer = [name for name in names if name.lower() in ROLE_WORDS]
    if stated and (root / str(stated[0])).is_dir() and stated[0] != ".":
        outer = list(map(str, stated))
    else:
        outer = choose_splits(root, outer) if len(outer) > 1 else []
    summary.leave_out("the folders", names, outer or names)
    return outer
