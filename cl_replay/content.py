"""Digests of what settings name but do not spell out: code from outside the package, objects and files."""

import dataclasses
import dis
import functools
import hashlib
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import packages_distributions, version
from logging import Logger
from pathlib import Path, PurePath
from types import CodeType, ModuleType
from typing import Any

from cl_replay.errors import UsageError
from cl_replay.settings import Configurable, import_object
from cl_replay.source_files import LIBRARIES, files_named, installed_package, source_text, with_imports

IMPORT_PATHS = (".path", ".optimizer", ".scheduler", ".class_path", "data.source", "data.benchmark")
WEIGHTS = (".weights", "backbone.name")  # These may name a folder, or a file with no suffix.
CODE, FILES = "code-", "files-"  # These begin the digests that earlier releases made otherwise, or not at all.
UNKNOWN = "unknown"  # In place of the digest of an object that shows nothing of itself.
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, PurePath)


def content_of(value: Any, field: str) -> dict[str, str]:
    """A digest for each setting below `field` that needs one, by its dotted name."""
    return {name: _file_digest(x) if isinstance(x, Path) else digest(x) for name, x in _named(value, field)}


def files_of(value: Any, field: str) -> set[Path]:
    """The files and folders that `content_of` reads, apart from installed ones."""
    return {file for _, x in _named(value, field) for file in ([x] if isinstance(x, Path) else _Walk(x).files)}


def values_of(value: Any) -> list[str]:
    """What an object holds, without its code's files."""
    return _Walk(value).lines


def digest(value: Any) -> str:
    walk = _Walk(value)
    text = repr([walk.lines, sorted(map(source_text, walk.files)), sorted(map(_package_digest, walk.packages))])
    return CODE + hashlib.sha256(text.encode()).hexdigest()[:10] if walk.is_known else UNKNOWN


def _named(value: Any, field: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Configurable):
        own = {name: item for name, item in value.changed_attributes().items() if name not in value.arguments()}
        yield from [(field, [type(value), own])] if own else _named(type(value), field)
        yield from _named(value.arguments(), field)
    elif isinstance(value, type):
        yield from [(field, value)] if _is_outside(value) else []
    elif dataclasses.is_dataclass(value):
        yield from _named(type(value), field)
        yield from _named({each.name: getattr(value, each.name) for each in dataclasses.fields(value)}, field)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named(item, field if key == "init_args" else f"{field}.{key}")
    elif isinstance(value, str | PurePath):
        with suppress(OSError, RuntimeError, UsageError):  # Whatever builds it will say so.
            text, path = str(value), Path(value).expanduser()
            if ("." in text and path.is_file()) or (text and field.endswith(WEIGHTS) and path.exists()):
                yield field, path
            elif (field.endswith(IMPORT_PATHS) or ".metrics." in field) and {".", ":"} & set(text):
                yield from [(field, code)] if _is_outside(code := import_object(field, text)) else []
    elif not (isinstance(value, _PLAIN) or hasattr(value, "tolist")):
        yield field, value


def _home(code: Any) -> str:
    return code.__name__ if isinstance(code, ModuleType) else getattr(code, "__module__", None) or "builtins"


def _is_outside(code: Any) -> bool:
    return _home(code).partition(".")[0] not in LIBRARIES


def _file_digest(path: Path, pattern: str = "*") -> str:
    checksum = hashlib.sha256()
    for each in filter(Path.is_file, sorted(path.glob(pattern)) or [path]):
        with each.open("rb") as file:
            hashlib.file_digest(file, lambda: checksum)
    return ("" if path.is_file() and "." in str(path) else FILES) + checksum.hexdigest()[:10]


def _package_digest(path: Path) -> str:
    return repr([*map(version, packages_distributions().get(path.stem, [])), _file_digest(path, "**/*.py")])


class _Walk:
    """The values that an object holds, and the source files and installed packages of its code."""

    def __init__(self, value: Any) -> None:
        self.lines, self.files, self.packages, self.is_known = list[str](), set[Path](), set[Path](), True
        self._seen: dict[int, tuple[int, Any]] = {}  # Each object is held, so that its id is not used again.
        self._add(value)
        self.files = with_imports(self.files)

    def _add(self, value: Any) -> None:
        if isinstance(value, _PLAIN) or id(value) in self._seen:
            self.lines.append(f"object {self._seen[id(value)][0]}" if id(value) in self._seen else repr(value))
            return
        if not isinstance(value, tuple):  # Whether equal tuples are one object is up to Python.
            self._seen[id(value)] = len(self._seen), value
        for part in self._parts(value):
            self._add(part)
        self.lines.append("end")

    def _parts(self, value: Any) -> Any:
        if isinstance(value, Mapping | list | tuple):
            return value.items() if isinstance(value, Mapping) else value
        if isinstance(value, set | frozenset):
            return sorted(map(digest, value))
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_consts
        if inspect.ismethod(value) or isinstance(value, functools.partial | property | functools.cached_property):
            return [getattr(value, x, None) for x in ("__func__", "__self__", "func", "args", "keywords", "fget")]
        if isinstance(value, type | ModuleType) or inspect.isroutine(value):
            return self._code(value)
        if hasattr(value, "tolist"):
            return [repr(value.tolist())]
        if hasattr(value, "named_modules"):
            # Weights and statistics change in training. A loss has neither, and its tensors are settings.
            own = {name: x for name, x in vars(value).items() if name != "training" and "hook" not in name}
            is_loss = next(value.parameters(), None) is None
            return type(value), [x for x in own.items() if is_loss or isinstance(x[1], _PLAIN)], own.get("_modules")
        if hasattr(value, "__dict__") and not isinstance(value, Logger):
            return type(value), sorted(x for x in vars(value).items() if x[0][0] != "_" or _is_outside(type(value)))
        self.is_known &= " at 0x" not in repr(value)
        return [repr(value).partition(" at 0x")[0]]

    def _code(self, code: Any) -> Iterator[Any]:
        home, was_known = _home(code), self.is_known
        yield getattr(code, "__qualname__", home), getattr(code, "__dict__", {}).get("__wrapped__")
        if not _is_outside(code):
            return
        scope = getattr(code, "__globals__", None) or getattr(sys.modules.get(home), "__dict__", {})
        file = Path(scope.get("__file__") or "")
        if home != "__main__" and (package := installed_package(file)):
            self.packages.add(package)
            return
        self.files |= {file, *files_named(home, file)}
        if isinstance(code, type):
            yield code.__bases__
            yield [x for x in vars(code).items() if inspect.isroutine(x[1]) or not x[0].startswith(("__", "_abc"))]
        elif inspect.isfunction(code):
            for x in (scope[name] for name in _names(code.__code__, "LOAD_GLOBAL") if name in scope):
                # A module's globals are in its file, but a script or a notebook sets its own as it runs.
                if isinstance(x, _PLAIN) or home == "__main__" or not file.is_file():
                    read = _names(code.__code__, "LOAD_ATTR")  # A script's other flags may hold its seed.
                    yield [getattr(x, name, None) for name in read] if isinstance(x, Namespace) else x
            for name in () if file.is_file() else _names(code.__code__, "IMPORT_NAME"):
                self.files.update(files_named(name, file))
            yield code.__code__ if not file.is_file() or code.__name__ == "<lambda>" else None
        self.is_known = was_known  # A lock or a handle beside the code hides nothing of the code.
        yield getattr(code, "__defaults__", None), getattr(code, "__kwdefaults__", None)
        for cell in getattr(code, "__closure__", None) or ():
            with suppress(ValueError):  # The cell is empty.
                yield cell.cell_contents


def _names(code: CodeType, operation: str) -> list[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname == operation}
    return sorted(own.union(*(_names(inner, operation) for inner in code.co_consts if isinstance(inner, CodeType))))
