"""Folders of images whose top level names the tasks."""

from pathlib import Path
from typing import Any

from cl_replay.data.readers.folder_layout import FolderLayout, subfolders
from cl_replay.data.readers.reading import ROLE_WORDS, Raw, choose_splits, listed
from cl_replay.errors import require


def images_by_domain(root: Path, stated: list[Any], raw: Raw) -> dict[str, list[tuple[str, str, str]]]:
    """For `train`, and any `test`: each image's path, class and domain.

    The splits are folders within each domain's, or hold the domains' folders.
    """
    names = [folder.name for folder in subfolders(root)]
    require(names, f"{root} needs a folder for each task, which holds a folder for each class")
    outer = [name for name in names if name.lower() in ROLE_WORDS]
    if stated and (root / str(stated[0])).is_dir() and stated[0] != ".":
        outer = list(map(str, stated))
    else:
        outer = choose_splits(str(root), outer) if len(outer) > 1 else []
    if outer and (unused := [name for name in names if name not in outer]):
        raw.left_out.append(f"the folders {listed(unused)}")
    splits: dict[str, list[tuple[str, str, str]]] = {}
    counts = set()
    for first, parent in enumerate([root / name for name in outer] or [root]):
        require(parent.is_dir(), f"data.splits: there is no folder {parent}")
        for domain in subfolders(parent):
            layout = FolderLayout(domain, ["."] if outer else stated)
            counts.add(len(layout.splits))
            raw.left_out += [f"in {domain.name}, {each}" for each in layout.left_out]
            raw.notes += layout.notes
            for role, images in zip(("train", "test")[first:], layout.splits.values(), strict=False):
                splits.setdefault(role, []).extend((str(path), label, domain.name) for path, label in images)
    require(len(counts) == 1, f"{root}: some folders have a test split and others have none: lay them out alike")
    return splits
