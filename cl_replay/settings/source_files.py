"""Finds the source files that a user's code imports, without running any of them."""

import ast
import posixpath
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import accumulate, product
from pathlib import Path

LIBRARIES = {
    *("cl_replay", "torch", "torchvision", "torchmetrics", "lightning", "avalanche", "numpy", "scipy", "sklearn"),
    *sys.stdlib_module_names,
}
"""The packages whose version and code are ignored, so that upgrading one does not invalidate finished runs."""


def with_imports(files: set[Path]) -> set[Path]:
    """These files and all that they import, even inside a function, apart from installed ones."""
    found, waiting = set(), list(files)
    while waiting:
        if (file := waiting.pop().resolve()) not in found and file.suffix == ".py" and not installed_package(file):
            found.add(file)
            waiting += [each for name in _read(file)[1] for each in files_named(name, file)]
    return found


def files_named(name: str, importer: Path) -> Iterator[Path]:
    """What `import name` could run: the module and the packages above it. Leading dots make it relative."""
    top, dots = name.partition(".")[0], len(name) - len(name.lstrip("."))
    if top in LIBRARIES:
        return
    paths = list(accumulate(filter(None, name.split(".")), posixpath.join))
    folders = [importer.parent]
    if dots:
        folders, paths = list(importer.parents[dots - 1 : dots]), ["__init__", *paths]
    with suppress(ValueError):  # Raised for a module that has no spec.
        if top and (spec := find_spec(top)):
            folders += [Path(each).parent for each in spec.submodule_search_locations or [spec.origin or ""]]
    for folder, path in product(folders, paths):
        yield from folder.glob(f"{path}.py")
        yield from folder.glob(f"{path}/__init__.py")


def installed_package(file: Path) -> Path | None:
    return next((x for x in (file, *file.parents) if x.parent.name in ("site-packages", "dist-packages")), None)


def source_text(file: Path) -> str:
    """A file's code without its comments and layout."""
    return _read(file)[0]


def _read(file: Path) -> tuple[str, list[str]]:
    try:
        return _parsed(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return "", []  # Python could not run it either.


@cache
def _parsed(source: bytes) -> tuple[str, list[str]]:
    """The code without comments and layout, and the names that it imports."""
    tree = ast.parse(source)
    return ast.unparse(tree), list(_imported_by(tree))


def _imported_by(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module, names, level):
                yield from ("." * (level or 0) + ".".join(filter(None, [module, each.name])) for each in names)
            case ast.Call(function, [ast.Constant(str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield name
