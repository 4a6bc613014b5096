"""Digests of the things that settings refer to: users' code, the values inside objects, and files."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.metadata import packages_distributions, version
from pathlib import Path, PurePath
from types import MethodType
from typing import Any

from cl_replay.common.hashing import checksum, sha256
from cl_replay.errors import UsageError
from cl_replay.settings.description import Configurable, import_object
from cl_replay.settings.source_files import LIBRARIES, files_named, installed_package, source_text, with_imports

IMPORT_PATHS = (".path", ".optimizer", ".scheduler", ".class_path", "data.source", "data.benchmark")
WEIGHTS = (".weights", "backbone.name")  # These may name a folder, or a file with no suffix.
CODE, FILES = "source-", "files-"
"""These begin the digest of an object with its code, and that of a folder or a file with no suffix."""
UNKNOWN = "unknown"
"""Stands for the digest of something that cannot be compared, such as a lambda or a class from a notebook."""
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, PurePath)


def content_of(value: Any, field: str) -> dict[str, str]:
    """Returns a digest for each setting in `value` that needs one, by its dotted name below `field`."""
    return {name: _file_digest(x) if isinstance(x, Path) else digest(x) for name, x in _named(value, field)}


def files_of(value: Any, field: str) -> set[Path]:
    """The files and folders that `content_of` reads, apart from installed ones."""
    return {file for _, x in _named(value, field) for file in ([x] if isinstance(x, Path) else _Parts(x).files)}


def values_of(value: Any) -> list[str]:
    """Returns the values that an object holds, as text. Its code is not included."""
    return _Parts(value).values


def digest(value: Any) -> str:
    """Returns a digest of the values that an object holds, and of the source files that define it."""
    parts = _Parts(value)
    code = sorted(map(source_text, parts.files)), sorted(map(_package_digest, parts.packages))
    return CODE + checksum([parts.values, *code])[:10] if parts.is_known else UNKNOWN


def _named(value: Any, field: str) -> Iterator[tuple[str, Any]]:
    """Yields the dotted name of each setting that needs a digest, with its object or its path."""
    match value:
        case type():
            if _is_outside(value):
                yield field, value
        case Configurable():
            yield from _named(type(value), field)
            yield from _named(value.arguments(), field)
        case _ if dataclasses.is_dataclass(value):
            yield from _named(type(value), field)
            yield from _named(vars(value), field)
        case Mapping() | list() | tuple():
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from _named(item, field if key == "init_args" else f"{field}.{key}")
        case str() | PurePath():
            with suppress(OSError, RuntimeError, UsageError):  # Whatever builds it will say so.
                text, path = str(value), Path(value).expanduser()
                is_import = (field.endswith(IMPORT_PATHS) or ".metrics." in field) and {".", ":"} & set(text)
                if ("." in text and path.is_file()) or (text and field.endswith(WEIGHTS) and path.exists()):
                    yield field, path
                elif is_import and _is_outside(code := import_object(field, text)):
                    yield field, code
        case _ if not (isinstance(value, _PLAIN) or hasattr(value, "tolist")):
            yield field, value


def _is_outside(code: Any) -> bool:
    return (getattr(code, "__module__", None) or "builtins").partition(".")[0] not in LIBRARIES


def _file_digest(path: Path, pattern: str = "*") -> str:
    # Hidden folders hold the records of git and of download tools, which change by themselves.
    hidden = set(path.glob(".*/**/*"))
    total = sha256(filter(Path.is_file, [path, *sorted(set(path.rglob(pattern)) - hidden)]))
    return ("" if path.is_file() and "." in str(path) else FILES) + total[:10]


def _package_digest(path: Path) -> str:
    return repr([*map(version, packages_distributions().get(path.stem, [])), _file_digest(path, "*.py")])


class _Parts:
    """The values that an object holds, and the source files and installed packages that define its classes."""

    def __init__(self, value: Any) -> None:
        self.values, self.files, self.packages, self.is_known = list[str](), set[Path](), set[Path](), True
        self._seen: dict[int, tuple[int, Any]] = {}  # Each object is held, so that its id is not used again.
        self._add(value)
        self.files = with_imports(self.files)

    def _add(self, value: Any) -> None:
        if isinstance(value, _PLAIN):
            self.values.append(repr(value))
            return
        if id(value) in self._seen:
            self.values.append(f"object {self._seen[id(value)][0]}")
            return
        if not isinstance(value, tuple):  # Whether equal tuples are one object is up to Python.
            self._seen[id(value)] = len(self._seen), value
        for part in self._inside(value):
            self._add(part)
        self.values.append("end")

    def _inside(self, value: Any) -> Any:
        match value:
            case Mapping():
                return value.items()
            case list() | tuple():
                return value
            case set() | frozenset():
                return sorted(map(digest, value))
            case partial():
                return value.func, value.args, value.keywords
            case MethodType():
                return value.__func__, value.__self__
        if isinstance(value, type) or inspect.isroutine(value):
            for code in filter(_is_outside, getattr(value, "__mro__", [value])):
                self._add_source(code)
            return [(value.__qualname__, None)]  # Stored digests of transforms were made of this pair.
        if hasattr(value, "tolist"):
            return [repr(value.tolist())]
        if hasattr(value, "named_modules"):
            # Weights and statistics change in training. A loss has neither, and its tensors are settings.
            held = {name: x for name, x in vars(value).items() if name != "training" and "hook" not in name}
            is_loss = next(value.parameters(), None) is None
            return (
                type(value),
                [x for x in held.items() if is_loss or isinstance(x[1], _PLAIN)],
                held.get("_modules"),
            )
        if hasattr(value, "__dict__") and not inspect.ismodule(value):
            return type(value), sorted(x for x in vars(value).items() if x[0][0] != "_" or _is_outside(type(value)))
        self.is_known &= " at 0x" not in repr(value)
        return [repr(value).partition(" at 0x")[0]]

    def _add_source(self, code: Any) -> None:
        file = Path(getattr(inspect.getmodule(code), "__file__", None) or "")
        if code.__module__ != "__main__" and (package := installed_package(file)):
            self.packages.add(package)
            return
        self.files |= {file, *files_named(code.__module__, file)}
        # A lambda or an inner function also depends on the variables around it, which its file does not show.
        self.is_known &= file.is_file() and (isinstance(code, type) or "<" not in code.__qualname__)
