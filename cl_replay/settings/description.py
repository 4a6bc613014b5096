"""Objects as plain data, so that a checkpoint can hold its settings and a resume can compare them."""

import dataclasses
import inspect
import math
import os
import pkgutil
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from inspect import Parameter
from typing import Any, Self, TypeVar

from cl_replay.common.hashing import crc
from cl_replay.errors import UsageError, require
from cl_replay.settings.type_checks import checked

REVISION = 2
"""Raised whenever a correction changes a built-in part's numbers, so that reports can name older runs."""
T = TypeVar("T")


class Configurable:
    """A base class that remembers its constructor's arguments, so that a run can record them as its settings."""

    _given: tuple[tuple[Any, ...], dict[str, Any]]
    _built: Mapping[str, Any] = {}
    """The value that each argument's attribute had when the constructor returned, or None if it had none."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            # Types are checked for our classes alone: a user's annotations may be loose.
            is_ours = cls.__module__.startswith("cl_replay.")
            cls.__init__ = _remembering(checked(cls.__init__) if is_ours else cls.__init__)  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        vars(instance)["_given"] = (args, kwargs)
        return instance

    def __init__(self) -> None:
        super().__init__()

    def arguments(self) -> dict[str, Any]:
        """Returns the constructor's arguments by name, including the defaults.

        It raises an error if one was reassigned later, since the constructor has neither checked nor used the new
        value.
        """
        for name, built in self._built.items():
            now = vars(self).get(name)
            require(
                now is built or describe(now) == describe(built),
                f"{name} was assigned after this {type(self).__name__} was built: pass it to the constructor",
            )
        args, kwargs = self._given
        bound = inspect.signature(self.__init__).bind(*args, **kwargs)  # type: ignore[misc]
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            kind = bound.signature.parameters[name].kind
            if kind is Parameter.VAR_KEYWORD:
                named |= value
            elif kind is not Parameter.VAR_POSITIONAL or value:
                named[name] = value
        return named


def _remembering(constructor: Callable[..., None]) -> Callable[..., None]:
    parameters = [name for name, x in inspect.signature(constructor).parameters.items() if x.kind != x.VAR_KEYWORD]

    @wraps(constructor)
    def construct(self: Configurable, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        self._built = {name: vars(self).get(name) for name in (*parameters, *self._built)}

    return construct


def describe(value: Any) -> Any:
    """Converts `value` to strings, numbers, lists and dicts. An unknown object is reduced to its class's name."""
    match value:
        case Configurable():
            return _with_class(value, value.arguments())
        case _ if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return _with_class(value, {each.name: getattr(value, each.name) for each in dataclasses.fields(value)})
        case Mapping():
            return {str(key): describe(item) for key, item in value.items()}
        case list() | tuple() | range():
            return list(map(describe, value))
        case os.PathLike():
            return os.fspath(value)
        case _ if _is_metric_class(value):
            return _path(value)
        case _ if hasattr(value, "tolist"):
            return describe(value.tolist())
        case float() if not math.isfinite(value):
            return {"float": str(value)}  # JSON has no infinity
        case None | int() | float() | str():
            return value
    return _describe_module(value) if hasattr(value, "named_modules") else object_name(value)


def _with_class(value: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"class_path": _path(type(value)), "init_args": describe(arguments)}


def _describe_module(module: Any) -> dict[str, str]:
    """Describes a module by its class and a checksum of its layers, which tells two of one class apart."""
    plain = {
        k: v
        for k, v in vars(module).items()
        if isinstance(v, int | float | str) and k[0] != "_" and k != "training"
    }
    layers = re.sub(r" at 0x\w+", "", repr(module))
    return {"object": f"{_path(type(module))} #{crc([f'{layers}{plain}'.encode()]):08x}"}


def object_name(value: Any) -> dict[str, str]:
    return {"object": _path(value if inspect.isroutine(value) else type(value))}


def rebuild(described: Any, field: str) -> Any:
    """The inverse of `describe`."""
    match described:
        case list():
            return [rebuild(item, field) for item in described]
        case {"float": text, **others} if not others:
            return float(text)
        case {"object": name, **others} if not others:
            raise UsageError(f"{field} was a {name} object, which is not stored: pass {field}=...")
        case {"class_path": path, "init_args": arguments, **others} if not others:
            cls = import_object(field, path)
            if _is_metric_class(cls):
                return described  # It is built once the number of classes is known.
            ours = isinstance(cls, type) and (issubclass(cls, Configurable) or dataclasses.is_dataclass(cls))
            require(ours, f"{field}: {path} is not a class of settings")
            return cls(**rebuild(arguments, field))
        case dict():
            return {key: rebuild(item, field) for key, item in described.items()}
    return described


def from_settings(kind: type[T], settings: Mapping[str, Any]) -> T:
    """Builds the dataclass `kind` from the settings that match its fields, and ignores the others."""
    return kind(**{name: settings[name] for name in inspect.signature(kind).parameters if name in settings})


def differences(old: Any, new: Any, field: str = "") -> dict[str, tuple[Any, Any]]:
    """Returns the old and the new value of each setting that differs between two descriptions, by dotted name."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return {} if old == new else {field: (old, new)}
    paths = old.get("class_path"), new.get("class_path")
    # The two recipes differ only in their defaults, and a config cannot tell them apart.
    if paths[0] != paths[1] and not all(str(path).startswith("cl_replay.replay.recipe.") for path in paths):
        return {field: paths}
    found: dict[str, tuple[Any, Any]] = {}
    for key in old | new:
        if key != "class_path":
            name = field if key == "init_args" else f"{field}.{key}".lstrip(".")
            found |= differences(old.get(key), new.get(key), name)
    return found


def distinct_names(objects: Sequence[Configurable]) -> list[str]:
    """Names each object after its class.

    Objects of the same class also get the arguments in which they differ, or a number if there are none.
    """
    described = [(type(each).__name__, describe(each.arguments())) for each in objects]
    names, counts = [], Counter[str]()
    for name, arguments in described:
        namesakes = [others for other, others in described if other == name]
        differing = [
            f"{key}={x!r}" for key, x in arguments.items() if any(each.get(key) != x for each in namesakes)
        ]
        if differing:
            name += f"({', '.join(differing)})"
        counts[name] += 1
        names.append(f"{name} #{counts[name]}" if counts[name] > 1 else name)
    return names


def import_object(field: str, path: str) -> Any:
    """Imports the object at a dotted path. `field` is the setting to name in an error."""
    try:
        found = pkgutil.resolve_name(path)
        if inspect.ismodule(found) and "." in path:
            # A package's function may hide a module of the same name, as `torchvision.models.alexnet` does.
            return pkgutil.resolve_name(":".join(path.rsplit(".", 1)))
        return found
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UsageError(f"{field}: cannot import {path!r} ({error})") from error


def _is_metric_class(value: Any) -> bool:
    return isinstance(value, type) and hasattr(value, "higher_is_better")


def _path(named: Any) -> str:
    module = named.__module__
    if module.startswith("cl_replay.replay."):
        # Name the subpackage, such as `cl_replay.replay.buffers`, so that the class can move between its files.
        module = ".".join(module.split(".")[:3])
    return f"{module}.{named.__qualname__}"
