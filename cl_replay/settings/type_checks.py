"""Arguments from Python, checked against their annotations as the command line checks its flags."""

import copy
import inspect
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any, TypeVar, cast, get_type_hints

from cl_replay.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])
UNCHECKED = "unchecked"
"""Marks an `Annotated` type that is for the command line alone."""
_hints = cache(partial(get_type_hints, include_extras=True))


def checked(function: F) -> F:
    signature = inspect.signature(function)

    @wraps(function)
    def with_checks(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        for name, parameter in signature.parameters.items():
            if name in given and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                check_argument(function, name, given[name])
            elif hasattr(parameter.default, "arguments"):
                # A change to the default strategy, buffer or part would reach every later run.
                kwargs.setdefault(name, copy.deepcopy(parameter.default))
        return function(*args, **kwargs)

    return cast(F, with_checks)


def check_argument(owner: Any, name: str, value: Any) -> None:
    """`owner` is a function or a dataclass. A tuple or an array may stand for a list, and a path for text."""
    annotation = _hints(owner).get(name, Any)
    if UNCHECKED in str(annotation) or _fits(value, annotation):
        return
    plain = _plain(value)
    if not (_fits(plain, annotation) or (isinstance(plain, list) and _fits(tuple(plain), annotation))):
        expected = re.sub(r"(\w+\.)+(?=\w)", "", inspect.formatannotation(annotation))
        where = owner.__qualname__.removesuffix(".__init__")
        raise UsageError(f"{where}: {name} must be {expected}, not {' '.join(repr(value).split())[:80]}")


def _fits(value: Any, annotation: Any) -> bool:
    # Here, so that importing a strategy needs PyTorch alone.
    from typeguard import CollectionCheckStrategy, TypeCheckError, check_type

    with suppress(TypeCheckError):
        check_type(value, annotation, collection_check_strategy=CollectionCheckStrategy.ALL_ITEMS)
        return True
    return False


def _plain(value: Any) -> Any:
    """As a YAML file would give it. JSON has turned a stored setting's whole-number keys into text."""
    if isinstance(value, Mapping):
        return {int(key) if str(key).isdecimal() else key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | set):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value
