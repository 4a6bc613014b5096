"""Reads users' files, and writes files atomically, so that a crash never leaves half of one."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from cl_replay.common.limits import MAX_TABLE_BYTES
from cl_replay.errors import UsageError, require

MAX_YAML_BYTES = 2**24


class _NoRepeats(yaml.SafeLoader):
    """Refuses repeated keys. YAML would let the last one win, and so silently drop a variant or a setting."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                line = key.start_mark.line + 1
                require(key.value not in seen, f"the key {key.value!r} comes again in line {line}")
                seen.add(key.value)
        return node


# YAML 1.1 takes 1e-4 for a string.
_NoRepeats.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_yaml(path: Path, names_under: tuple[str, ...] = ()) -> Any:
    """Reads a YAML file in UTF-8 or UTF-16, with or without a byte-order mark.

    `names_under` lists top-level keys whose value is a name, or a mapping with names as its keys. Those names are
    kept as text, exactly as they were typed.
    """
    require(path.stat().st_size <= MAX_YAML_BYTES, f"{path} is over {MAX_YAML_BYTES >> 20} MiB: is it a config?")
    try:
        with path.open("rb") as file:
            loader = _NoRepeats(file)
            root = loader.get_single_node()
        if isinstance(root, yaml.MappingNode):
            for key, value in root.value:
                if key.value in names_under:
                    _keep_as_text(value, loader)
        return loader.construct_document(root) if root else None
    except (yaml.YAMLError, UsageError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error


def read_text(path: Path) -> str:
    """Reads a text file in UTF-8, UTF-16 or Windows-1252, and decompresses it if its suffix says so."""
    import fsspec
    from bs4 import UnicodeDammit

    with fsspec.compression.compr[fsspec.utils.infer_compression(path.name)](path.open("rb"), mode="rb") as file:
        size = max(2**26, path.stat().st_size)  # In pieces, since a compressed file may hold far more.
        content = b"".join(islice(iter(partial(file.read, size), b""), MAX_TABLE_BYTES // size + 1))
    require(len(content) <= MAX_TABLE_BYTES, f"{path} holds over {MAX_TABLE_BYTES >> 30} GiB")
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def read_yaml_value(text: str) -> Any:
    try:
        return yaml.load(text, _NoRepeats)
    except yaml.YAMLError as error:
        raise UsageError(f"cannot read {text!r}: {error}") from error


def _keep_as_text(node: yaml.Node, loader: yaml.SafeLoader) -> None:
    """Marks names as strings. YAML would otherwise read `off` as False, and `0.1` and `0.10` as the same name."""
    names = [node]
    if isinstance(node, yaml.MappingNode):
        loader.flatten_mapping(node)
        names = [key for key, _ in node.value]
    elif node.tag == "tag:yaml.org,2002:null":
        return
    for name in names:
        if isinstance(name, yaml.ScalarNode):
            name.tag = loader.DEFAULT_SCALAR_TAG


def read_json(path: Path, version: int, keys: set[str]) -> dict[str, Any]:
    """Reads one of this package's JSON files. It must have `keys`, and a format of at most `version`."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    require(isinstance(content, dict) and type(content.get("format")) is int, f"{path} is not from cl_replay")
    require(content["format"] <= version, f"{path} has format {content['format']}, from a later cl_replay")
    require(keys <= content.keys(), f"{path} lacks {', '.join(sorted(keys - content.keys()))}")
    return content


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file for writing, which replaces `path` once it is complete."""
    # Beside the target, because a rename is atomic only within one file system.
    unfinished = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if unfinished.exists():
            unfinished.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def printable(words: str) -> str:
    """Replaces line breaks and control characters with spaces, so that a user's text is safe to print."""
    return "".join(character if character.isprintable() else " " for character in words)


def csv_columns(rows: list[dict[str, Any]]) -> list[str]:
    """The keys of all rows, in the order in which they first appear."""
    return list(dict.fromkeys(chain(*rows)))


def csv_text(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, csv_columns(rows), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Writes JSON with one line for each top-level key, which keeps a file both short and readable."""
    lines = (f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in content.items())
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")
