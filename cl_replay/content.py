"""Digests of what settings name but do not spell out: code from outside the package, objects and files.

A digest ignores comments, layout and docstrings. It follows the functions, classes and constants in use.
"""

import ast
import dataclasses
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from cl_replay.errors import UsageError
from cl_replay.settings import Configurable, import_object

LIBRARIES = {
    *("cl_replay", "torch", "torchvision", "torchmetrics", "lightning", "avalanche", "numpy", "scipy", "sklearn"),
    *sys.stdlib_module_names,
}
"""Known by name and version, so that an upgrade does not make every finished run a new one."""
IMPORT_PATHS = (".path", ".optimizer", ".scheduler")
UNKNOWN = "unknown"
"""In place of the digest of an object that shows nothing of itself."""
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, PurePath)


def content_of(value: Any, field: str) -> dict[str, str]:
    """A digest for each setting below `field` that needs one, by its dotted name."""
    if isinstance(value, Configurable):
        own = {name: item for name, item in value.changed_attributes().items() if name not in value.arguments()}
        found = {field: digest([type(value), own])} if own or _is_outside(type(value)) else {}
        return found | content_of(value.arguments(), field)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        found = {field: digest(type(value))} if _is_outside(type(value)) else {}
        return found | content_of(
            {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}, field
        )
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {name: own for key, item in items for name, own in content_of(item, f"{field}.{key}").items()}
    if isinstance(value, str | PurePath):
        return _content_named(str(value), field)
    if isinstance(value, type):
        return {field: digest(value)} if _is_outside(value) else {}
    is_described = isinstance(value, _PLAIN) or hasattr(value, "tolist")
    return {} if is_described else {field: digest(value)}


def digest(value: Any) -> str:
    parts = list(_Walk().parts(value))
    if UNKNOWN in parts:
        return UNKNOWN
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()[:10]


def _content_named(text: str, field: str) -> dict[str, str]:
    if "." not in text:
        return {}
    with suppress(OSError, ValueError), Path(text).expanduser().open("rb") as file:
        return {field: hashlib.file_digest(file, "sha256").hexdigest()[:10]}
    if field.endswith(IMPORT_PATHS):
        with suppress(UsageError):  # Whatever builds it will say so.
            if _is_outside(named := import_object(field, text)):
                return {field: digest(named)}
    return {}


def _is_outside(named: Any) -> bool:
    module = named.__name__ if isinstance(named, ModuleType) else getattr(named, "__module__", None) or "builtins"
    return module.partition(".")[0] not in LIBRARIES


class _Walk:
    """Turns an object, and all that it depends on, into lines of text."""

    def __init__(self) -> None:
        self.seen: dict[int, Any] = {}

    def parts(self, value: Any) -> Iterator[str]:
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, list | tuple):
            for item in value:
                yield from self.parts(item)
        elif isinstance(value, set | frozenset):
            yield from sorted(map(digest, value))
        elif id(value) not in self.seen:
            self.seen[id(value)] = value  # Held, so that its id is not used again.
            yield from self._object(value)

    def _object(self, value: Any) -> Iterator[str]:
        if isinstance(value, Mapping):
            yield from self.parts(list(value.items()))
        elif isinstance(value, functools.partial):
            yield from self.parts([value.func, value.args, sorted(value.keywords.items())])
        elif inspect.ismethod(value):
            yield from self.parts([value.__func__, value.__self__])
        elif isinstance(value, property | functools.cached_property | staticmethod | classmethod):
            yield from self.parts([getattr(value, name, None) for name in ("fget", "func", "__func__")])
        elif isinstance(value, type | ModuleType) or inspect.isroutine(value):
            yield from self._code(value)
        elif hasattr(value, "tolist"):
            yield repr(value.tolist())
        elif hasattr(value, "named_modules"):
            yield from self._module(value)
        elif hasattr(value, "__dict__"):
            yield from self.parts([type(value), _public(vars(value))])
        else:
            yield UNKNOWN if " at 0x" in repr(value) else repr(value)

    def _code(self, value: Any) -> Iterator[str]:
        yield getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
        value = inspect.unwrap(value) if hasattr(value, "__wrapped__") else value
        if not _is_outside(value):
            return
        if isinstance(value, type):
            members = {name: member for name, member in vars(value).items() if _is_written(name, member)}
            yield from self.parts([value.__bases__, members])
        elif isinstance(value, FunctionType):
            yield from self._function(value)

    def _function(self, function: FunctionType) -> Iterator[str]:
        yield _source(function)
        yield from self.parts([function.__defaults__, function.__kwdefaults__])
        for cell in function.__closure__ or ():
            # A list that a function holds may be a log, which grows with each call.
            with suppress(ValueError):
                if not isinstance(cell.cell_contents, list | dict | set):
                    yield from self.parts(cell.cell_contents)
        names = sorted(_names(function.__code__))
        for name in names:
            used = function.__globals__.get(name)
            if isinstance(used, list | dict | set):
                yield _assignment(function.__module__, name)
            elif isinstance(used, ModuleType) and _is_outside(used) and "site-packages" not in str(used):
                yield from self.parts([vars(used)[other] for other in names if other in vars(used)])
            elif _is_followed(used, function):
                yield from self.parts(used)

    def _module(self, module: Any) -> Iterator[str]:
        """Weights are left out, since they change in training. A loss has none, and its buffers are settings."""
        yield from self.parts([type(layer) for layer in module.modules()])
        if next(module.parameters(), None) is None:
            for layer in module.modules():
                settings = {name: x for name, x in _public(vars(layer)).items() if name != "training"}
                yield from self.parts([settings, dict(layer.named_buffers(recurse=False))])


def _is_written(name: str, member: Any) -> bool:
    """As opposed to what Python adds to a class."""
    return inspect.isroutine(member) or not (
        name.startswith("__") or name == "_abc_impl" or inspect.ismemberdescriptor(member)
    )


def _is_followed(used: Any, function: FunctionType) -> bool:
    """Constants, and code other than that of another installed package."""
    if not (isinstance(used, type) or inspect.isroutine(used)):
        return (
            isinstance(used, (*_PLAIN, tuple, functools.partial))
            or hasattr(used, "tolist")
            or hasattr(used, "named_modules")
        )
    home = getattr(used, "__module__", None) or ""
    is_installed = "site-packages" in str(sys.modules.get(home))
    return not is_installed or home.partition(".")[0] == function.__module__.partition(".")[0]


def _public(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in sorted(attributes.items()) if not name.startswith("_")}


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _source(function: FunctionType) -> str:
    # A lambda's source is the whole statement around it.
    if function.__name__ != "<lambda>":
        with suppress(OSError, SyntaxError, TypeError):
            [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
            if isinstance(definition, ast.FunctionDef) and definition.name == function.__code__.co_name:
                definition.body = definition.body[ast.get_docstring(definition) is not None :] or [ast.Pass()]
                return ast.unparse(definition)
    return _bytecode(function.__code__)


def _bytecode(code: CodeType) -> str:
    constants = [_bytecode(each) if isinstance(each, CodeType) else digest(each) for each in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


def _assignment(module: str, name: str) -> str:
    """As it is written, since a list may have grown by now."""
    try:
        statements = ast.parse(inspect.getsource(sys.modules[module])).body
    except (OSError, TypeError, KeyError, SyntaxError):
        return name
    assignments = [each for each in statements if isinstance(each, ast.Assign | ast.AnnAssign)]
    return "\n".join(text for text in map(ast.unparse, assignments) if text.replace(":", " ").split()[0] == name)
