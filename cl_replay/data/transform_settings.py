"""Converts transforms between their two forms: objects, and the plain data that configs and checkpoints hold."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

from torch import nn
from torchvision import transforms as v1
from torchvision.transforms import v2

from cl_replay.common.hashing import checksum
from cl_replay.errors import UsageError, require, require_choice
from cl_replay.settings.content import values_of
from cl_replay.settings.description import import_object

CHAINS = (v1.Compose, v2.Compose, nn.Sequential)
ENUMS = {"interpolation": v1.InterpolationMode, "policy": v1.AutoAugmentPolicy}


def read_transforms(setting: Any, field: str) -> tuple[list[Callable], list[dict[str, Any]]]:
    """Returns a setting's transforms in order, and their description as plain data.

    The description is the same whether a transform was given as an object, by name, or by its class path.
    """
    steps: list[Callable] = []
    described: list[Any] = []
    for given in _unchained(setting):
        built = _unchained(_built(given, field))
        by_attributes = list(map(_by_attributes, built))
        steps += built
        described += by_attributes if all(by_attributes) else [_as_given(given, field)]
    return steps, described


def within(steps: Any) -> Iterator[Any]:
    """Yields these transforms, and all transforms that are nested in them."""
    for step in _unchained(steps):
        yield step
        yield from within(list(getattr(step, "transforms", [])) if is_torchvisions(step) else [])


def is_torchvisions(step: Any) -> bool:
    """Returns whether the transform is an instance of a torchvision class, with none of its methods replaced."""
    is_replaced = any(callable(getattr(type(step), name, None)) for name in getattr(step, "__dict__", ()))
    return type(step).__module__.startswith("torchvision.transforms") and not is_replaced


def _unchained(value: Any) -> list[Any]:
    """Flattens any lists and `Compose`s into one list of transforms."""
    if type(value) in CHAINS:
        value = list(getattr(value, "transforms", value))
    if isinstance(value, list | tuple | nn.ModuleList):
        return [step for each in value for step in _unchained(each)]
    return [value]


def _built(given: Any, field: str) -> Callable:
    match given:
        case str():
            return _constructed(given, {}, field)
        case {"class_path": str(path), **others} if others.keys() <= {"init_args"}:
            return _constructed(path, others.get("init_args") or {}, field)
        case {"object": name}:
            raise UsageError(f"{field} was a {name} object, which is not stored: give it again")
        case type():
            raise UsageError(f"{field} needs a transform, not its class: call {given!r}")
    require(
        callable(given),
        f"{field} takes a transform or a list of them, each an object, a name or "
        f"{{class_path: NAME, init_args: {{...}}}}, not {given!r:.80}",
    )
    return given


def _constructed(path: str, arguments: Any, field: str) -> Callable:
    if "." not in path:
        require_choice(field, path, [name for name, each in vars(v2).items() if isinstance(each, type)])
    cls = import_object(field, path) if "." in path else getattr(v2, path)
    require(isinstance(cls, type) and "__call__" in dir(cls), f"{field}: {path} is not a class of transforms")
    try:
        parameters = inspect.signature(cls).parameters
        return cls(**{name: _argument(x, parameters.get(name), field) for name, x in {**arguments}.items()})
    except (TypeError, ValueError) as error:
        raise UsageError(f"{field}: cannot build {path}: {error}") from error


def _argument(value: Any, parameter: inspect.Parameter | None, field: str) -> Any:
    """Converts an argument from YAML, which has no tuples, enums or objects, to what the `parameter` takes."""
    if parameter is None:
        return value
    if parameter.name == "transforms":
        return [_built(each, field) for each in (value if isinstance(value, list | tuple) else [value])]
    annotation = str(parameter.annotation)
    match value:
        case {"class_path": _}:
            return _built(value, field)
        case str() if parameter.name in ENUMS:
            if isinstance(parameter.default, Enum) or "InterpolationMode" in annotation:
                return ENUMS[parameter.name](value.rpartition(".")[2].lower())
        case list() if isinstance(parameter.default, tuple) or "tuple" in annotation.lower():
            return tuple(value)
    return value


def _by_attributes(step: Any) -> dict[str, Any] | None:
    """Describes a transform by its class and by the arguments that differ from their defaults.

    The arguments are read from its attributes. Returns None unless they rebuild an equal transform.
    """
    cls, arguments = type(step), {}
    if inspect.isroutine(step) or cls.__module__ == "__main__":
        return None
    with suppress(Exception):  # A constructor may object in any way to the attributes that it has made.
        held = dict(vars(step))
        if cls is v2.RandomCrop and step.padding:
            held["padding"] = [step.padding[side] for side in (0, 2, 1, 3)]  # It takes them in another order.
        if cls is v2.RandomErasing and step.value is None:
            held["value"] = "random"
        for name, parameter in inspect.signature(cls).parameters.items():
            value = _plain(held.get(name, getattr(step, name, None)), is_torchvisions(step))
            if value is not None and (parameter.default is parameter.empty or value != _plain(parameter.default)):
                arguments[name] = value
        spec = {"class_path": _public_path(cls), "init_args": arguments}
        if type(again := _built(spec, "")) is cls and _state(again) == _state(step):
            return spec
    return None


def _state(step: Any) -> Any:
    if not is_torchvisions(step):
        return _digest(step)
    return {name: _plain(x) for name, x in vars(step).items() if name[0] != "_" and name != "training"}


def _plain(value: Any, rounds: bool = False) -> Any:
    """Converts a value to plain data. `rounds` writes 1.0 as 1, so that both give a sweep's run the same key."""
    match value:
        case Enum():
            return _plain(value.value, rounds)
        case _ if hasattr(value, "tolist"):
            return _plain(value.tolist(), rounds)
        case list() | tuple() | nn.ModuleList():
            return [_plain(each, rounds) for each in value]
        case float() if rounds and value.is_integer():
            return int(value)
        case None | int() | float() | str():
            return value
        case dict() if all(isinstance(key, str) for key in value):
            return {key: _plain(each, rounds) for key, each in value.items()}
    if spec := callable(value) and _by_attributes(value):
        return spec
    raise TypeError(f"{value!r} is not plain data")


def _as_given(given: Any, field: str) -> dict[str, Any]:
    """Describes a transform that `_by_attributes` cannot: as the config gave it, or by its name and a digest."""
    with suppress(TypeError):
        if isinstance(given, str | Mapping):
            return {"init_args": {}} | _plain({"class_path": given} if isinstance(given, str) else dict(given))
    step = _built(given, field)
    named = step if inspect.isroutine(step) else type(step)
    return {"object": f"{named.__qualname__} #{_digest(step)}"}


def _digest(step: Any) -> str:
    """Returns a digest of a transform's values, and of a lambda's code.

    Source files are left out. They count in the run's content, where a user may accept a change.
    """
    weights = [each.state_dict() for each in within(step) if isinstance(each, nn.Module)]
    return checksum([values_of(step), weights])[:10]


def _public_path(cls: type) -> str:
    homes = (home.__name__ for home in (v1, v2) if getattr(home, cls.__name__, None) is cls)
    return f"{next(homes, cls.__module__)}.{cls.__qualname__}"
