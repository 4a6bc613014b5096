"""Arguments from Python, checked against their annotations as the command line checks its flags."""

import copy
import inspect
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any, TypeVar, cast, get_args, get_type_hints

from cl_replay.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])
UNCHECKED = "unchecked"
"""Marks an `Annotated` type that is for the command line alone."""
_hints = cache(partial(get_type_hints, include_extras=True))


def checked(function: F) -> F:
    signature = inspect.signature(function)
    named = {name for name, each in signature.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD}

    @wraps(function)
    def with_checks(*args: Any, **kwargs: Any) -> Any:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            if name in named:
                check_argument(function, name, value)
        return function(*args, **kwargs, **_copied_defaults(signature, args, kwargs))

    return cast(F, with_checks)


def _copied_defaults(signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    """Copies of the default strategies, buffers and parts, since a change to one would reach every later run."""
    left = [each for each in list(signature.parameters.values())[len(args) :] if each.name not in kwargs]
    return {each.name: copy.deepcopy(each.default) for each in left if hasattr(each.default, "arguments")}


def check_argument(owner: Any, name: str, value: Any) -> None:
    """`owner` is a function or a dataclass. A tuple or an array may stand for a list, and a path for text."""
    annotation = _hints(owner).get(name, Any)
    is_unchecked = any(UNCHECKED in get_args(each) for each in (annotation, *get_args(annotation)))
    if is_unchecked or _fits(value, annotation):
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
