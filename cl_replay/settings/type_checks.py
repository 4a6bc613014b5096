"""Checks arguments against their annotations, which give their types and may give their ranges."""

import copy
import inspect
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Annotated, Any, TypeVar, cast, get_type_hints

from cl_replay.errors import UsageError, require

F = TypeVar("F", bound=Callable[..., Any])
UNCHECKED = "unchecked"
"""Marks an `Annotated` type that only the command line uses, and that `checked` skips."""
_types, _annotations = cache(get_type_hints), cache(partial(get_type_hints, include_extras=True))


@dataclass(frozen=True)
class Range:
    """Bounds for a number or for each of several, as in `Annotated[float, Range(above=0, at_most=1)]`."""

    at_least: float = -math.inf
    above: float = -math.inf
    at_most: float = math.inf
    below: float = math.inf

    def __contains__(self, value: Any) -> bool:
        if isinstance(value, list):
            return all(each in self for each in value)
        return value is None or (self.at_least <= value <= self.at_most and self.above < value < self.below)

    def __repr__(self) -> str:
        return " and ".join(f"{name} {x:,}" for name, x in vars(self).items() if math.isfinite(x)).replace("_", " ")


Count = Annotated[int, Range(at_least=0)]
PositiveInt = Annotated[int, Range(above=0)]
NonNegative = Annotated[float, Range(at_least=0)]
Positive = Annotated[float, Range(above=0)]


def checked(function: F) -> F:
    """Decorates a function so that each call checks its arguments against their annotations."""
    signature = inspect.signature(function)

    @wraps(function)
    def with_checks(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        for name, parameter in signature.parameters.items():
            if name in given and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                check_argument(function, name, given[name])
            elif hasattr(parameter.default, "arguments"):
                # Copy a default strategy, buffer or part, so that changing it cannot affect later runs.
                kwargs.setdefault(name, copy.deepcopy(parameter.default))
        return function(*args, **kwargs)

    return cast(F, with_checks)


def check_argument(owner: Any, name: str, value: Any) -> None:
    """Checks a value against the annotation of `name` in `owner`, which is a function or a dataclass.

    A tuple or an array is accepted for a list, and a path for a string.
    """
    kind, annotation = _types(owner).get(name, Any), _annotations(owner).get(name)
    if UNCHECKED in str(annotation):
        return
    must_be = f"{owner.__qualname__.removesuffix('.__init__')}: {name} must be"
    if not any(_fits(form, kind) for form in _forms(value)):
        expected = re.sub(r"(\w+\.)+(?=\w)", "", inspect.formatannotation(kind))
        raise UsageError(f"{must_be} {expected}, not {' '.join(repr(value).split())[:80]}")
    for bounds in getattr(annotation, "__metadata__", ()):
        require(_plain(value) in bounds, f"{must_be} {bounds} (and finite), not {value}")


def _forms(value: Any) -> Iterator[Any]:
    yield value
    yield (plain := _plain(value))
    if isinstance(plain, list):
        yield tuple(plain)


def _fits(value: Any, annotation: Any) -> bool:
    # This is imported late, so that importing a strategy needs only PyTorch.
    from typeguard import CollectionCheckStrategy, TypeCheckError, check_type

    with suppress(TypeCheckError):
        check_type(value, annotation, collection_check_strategy=CollectionCheckStrategy.ALL_ITEMS)
        return True
    return False


def _plain(value: Any) -> Any:
    """Converts a value to the types that a YAML file would give.

    Keys that JSON has made text become numbers again.
    """
    match value:
        case Mapping():
            return {int(key) if str(key).isdecimal() else key: _plain(item) for key, item in value.items()}
        case list() | tuple() | range() | set():
            return list(map(_plain, value))
        case os.PathLike():
            return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value
