"""Objects as plain data, so that a checkpoint can hold its settings and a resume can compare them."""

import dataclasses
import inspect
import math
import os
import pkgutil
import re
import zlib
from abc import ABCMeta
from collections.abc import Mapping, Sequence
from typing import Any, Self

from cl_replay.errors import UsageError, require
from cl_replay.setting_table import ADDED_DEFAULTS
from cl_replay.type_checks import check_argument, checked, own_defaults

REVISION = 1
"""Raised whenever a correction changes a built-in part's numbers, so that reports can name older runs."""


class _MarksBuilt(ABCMeta):
    """Lets an object tell what is set after its constructor from what that sets."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        instance = super().__call__(*args, **kwargs, **own_defaults(cls.__signature__, args, kwargs))
        instance.__dict__["_changed"] = ()
        return instance

    @property
    def __signature__(cls) -> inspect.Signature:
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class Configurable(metaclass=_MarksBuilt):
    """Remembers its constructor's arguments, whatever a subclass does with them, and any that are set later."""

    _given: tuple[tuple[Any, ...], dict[str, Any]]
    _changed: tuple[str, ...]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Ours alone: a user's annotations may be loose.
        if cls.__module__.startswith("cl_replay.") and "__init__" in vars(cls):
            cls.__init__ = checked(cls.__init__)  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        instance.__dict__["_given"] = (args, kwargs)
        return instance

    def __init__(self) -> None:
        super().__init__()

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and "_changed" in self.__dict__:
            self._note_change(name, value)
        super().__setattr__(name, value)

    def _note_change(self, name: str, value: Any) -> None:
        # One that does not exist yet is nothing that the object reads.
        exists = name in self.__dict__ or hasattr(type(self), name)
        constructor = getattr(type(self).__init__, "__wrapped__", None)
        if constructor and name in constructor.__annotations__:
            require(exists, f"{type(self).__name__} reads {name} when it is built: pass it to the constructor")
            check_argument(constructor, name, value)
        if exists and name not in self._changed:
            self.__dict__["_changed"] += (name,)

    def changed_attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dict__.get("_changed", ())}

    def arguments(self) -> dict[str, Any]:
        args, kwargs = self._given
        bound = inspect.signature(self.__init__).bind(*args, **kwargs)  # type: ignore[misc]
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            kind = bound.signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                named.update(value)
            elif kind is not inspect.Parameter.VAR_POSITIONAL or value:
                named[name] = value
        return named | {name: value for name, value in self.changed_attributes().items() if name in named}


def adopt_assignments(value: Any) -> None:
    """Builds each of our objects again whose arguments were assigned to, so that its checks and effects hold."""
    for item in value if isinstance(value, list | tuple) else ():
        adopt_assignments(item)
    if isinstance(value, Configurable):
        arguments, changed = value.arguments(), value.changed_attributes()
        adopt_assignments(list(arguments.values()))
        if changed.keys() & arguments.keys() and is_built_in(value) and not hasattr(value, "setup"):
            fresh = {name: x for name, x in vars(type(value)(**arguments)).items() if name[0] != "_"}
            vars(value).update(fresh | changed)


def describe(value: Any) -> Any:
    """`value` in strings, numbers, lists and dicts. Other objects are reduced to their class's name."""
    if isinstance(value, Configurable):
        return {"class_path": _path(type(value)), "init_args": describe(value.arguments())}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"class_path": _path(type(value)), "init_args": describe(fields)}
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [describe(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _is_metric_class(value):
        return _path(value)
    if hasattr(value, "tolist"):
        return describe(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}  # JSON has no infinity
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "named_modules"):
        # Enough to tell two networks or losses of one class apart.
        plain = {
            k: v
            for k, v in vars(value).items()
            if isinstance(v, int | float | str) and k[0] != "_" and k != "training"
        }
        layers = re.sub(r" at 0x\w+", "", repr(value))
        return {"object": f"{_path(type(value))} #{zlib.crc32(f'{layers}{plain}'.encode()):08x}"}
    return object_name(value)


def is_built_in(value: object) -> bool:
    """Whether it is of one of our classes, with none of its methods replaced."""
    replaced = any(callable(getattr(type(value), name, None)) for name in vars(value))
    return type(value).__module__.startswith("cl_replay.") and not replaced


def object_name(value: Any) -> dict[str, str]:
    return {"object": _path(value if inspect.isroutine(value) else type(value))}


def rebuild(described: Any, field: str) -> Any:
    """The inverse of `describe`."""
    if isinstance(described, list):
        return [rebuild(item, field) for item in described]
    if not isinstance(described, dict):
        return described
    if described.keys() == {"float"}:
        return float(described["float"])
    if described.keys() == {"object"}:
        raise UsageError(f"{field} was a {described['object']} object, which is not stored: pass {field}=...")
    if described.keys() == {"class_path", "init_args"}:
        cls = import_object(field, described["class_path"])
        if _is_metric_class(cls):
            return described  # It is built once the number of classes is known.
        ours = isinstance(cls, type) and (issubclass(cls, Configurable) or dataclasses.is_dataclass(cls))
        require(ours, f"{field}: {described['class_path']} is not a class of settings")
        return cls(**rebuild(described["init_args"], field))
    return {key: rebuild(item, field) for key, item in described.items()}


def differences(old: Any, new: Any, field: str = "") -> dict[str, tuple[Any, Any]]:
    """Where two descriptions differ, by the dotted names of their flags."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return {} if old == new else {field: (old, new)}
    paths = old.get("class_path"), new.get("class_path")
    # The two recipes differ only in their defaults, and a config cannot tell them apart.
    if paths[0] != paths[1] and not all(str(path).startswith("cl_replay.replay.recipe.") for path in paths):
        return {field: paths}
    found = {}
    for key in (key for key in {**old, **new} if key != "class_path"):
        name = field if key == "init_args" else f"{field}.{key}".lstrip(".")
        found.update(differences(old.get(key), new.get(key), name))
    return found


def without_added_defaults(value: Any, field: str = "") -> Any:
    """Described settings, or a config, as the first release would have written them if it could have."""
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        name = field if key == "init_args" else f"{field}.{key}".lstrip(".")
        if name not in ADDED_DEFAULTS or ADDED_DEFAULTS[name] != _built_in_name(item):
            kept[key] = without_added_defaults(item, name)
    return kept


def distinct_names(objects: Sequence[Configurable]) -> list[str]:
    """The names of their classes. Those of one class get the arguments in which they differ, or else a number."""
    names = []
    for own in objects:
        namesakes = [describe(each.arguments()) for each in objects if type(each).__name__ == type(own).__name__]
        arguments = describe(own.arguments()).items()
        differing = [f"{key}={x!r}" for key, x in arguments if any(other.get(key) != x for other in namesakes)]
        names.append(f"{type(own).__name__}({', '.join(differing)})" if differing else type(own).__name__)
    repeats = [names[:number].count(name) for number, name in enumerate(names)]
    return [f"{name} #{repeat + 1}" if repeat else name for name, repeat in zip(names, repeats, strict=True)]


def import_object(field: str, path: str) -> Any:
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


def _built_in_name(value: Any) -> Any:
    if (
        isinstance(value, dict)
        and value.get("class_path", "").startswith("cl_replay.")
        and not value.get("init_args")
    ):
        return value["class_path"].rpartition(".")[2]
    return value


def _path(named: Any) -> str:
    module = named.__module__
    if module.startswith("cl_replay.replay."):
        # By its choice, such as `cl_replay.replay.buffers`, so that a stored name survives a move between files.
        module = ".".join(module.split(".")[:3])
    return f"{module}.{named.__qualname__}"
