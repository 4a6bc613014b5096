"""Merges flags and configs into one dict of what was given. Each setting's type says how.

Defaults join only after jsonargparse has checked that dict, so a default never passes from one class to another.
"""

import inspect
import re
import sys
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from types import NoneType
from typing import Any, get_args

from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import Trainer
from lightning_utilities.core.inheritance import get_all_subclasses

from cl_replay.common.files import read_yaml_value
from cl_replay.errors import UsageError, require
from cl_replay.settings.description import describe, import_object

Arguments = dict[str, Any]
UNTYPED = (Any, object, inspect.Parameter.empty)
UNKNOWN = inspect.Parameter("unknown", inspect.Parameter.KEYWORD_ONLY, default=None)


class Setting:
    """A setting with its type. A class for it is held as a dict of `class_path` and `init_args`.

    Args:
        flag: Its dotted name.
        follows_saved: Whether a saved config has been read, which spells out every default.
    """

    def __init__(self, flag: str, annotation: Any, follows_saved: bool = False) -> None:
        self.flag, self.types, self.follows_saved = flag, _types_in(annotation), follows_saved
        self.classes = {
            each
            for each in self.types
            if isinstance(each, type) and each.__module__.partition(".")[0] not in sys.stdlib_module_names
        }

    def assign(self, old: Any, key: str, value: Any) -> Any:
        """What the setting holds once `value` is given to it, or to the dotted `key` below it."""
        old, given = _loaded(old), _loaded(value)
        if given is None and not key:
            return None
        for group in self.classes:
            if is_dataclass(group) or group is Trainer:
                return self._assign_argument(
                    defaults_of(group).as_dict() if old is None else old, key, value, group
                )
        if key:
            return self._assign_below(old, key, value)
        if isinstance(given, dict) and self.classes:
            held = self._change_class(old, given["class_path"]) if "class_path" in given else old
            for name, item in given.items():
                held = self._assign_below(held, str(name), item)
            return held
        if isinstance(given, dict) and list in self.types:
            return [given]  # The parser would build a lone transform by its own rules for classes.
        if isinstance(given, list) and self.classes:
            earlier = old if isinstance(old, list) and len(old) == len(given) else [old] * len(given)
            return [self.assign(before, "", item) for before, item in zip(earlier, given, strict=True)]
        if not isinstance(given, str) or str in self.types or given in self.types:
            return value
        if self._find(given):
            return self._change_class(old, given)
        return given.lower() if given.lower() in self.types else value

    def _assign_below(self, old: Any, key: str, value: Any) -> Any:
        if isinstance(old, list) and old:
            return [*old[:-1], self._assign_below(old[-1], key, value)]
        if key == "class_path":
            return self._change_class(old, value)
        if not isinstance(old, dict):
            old = {"class_path": old} if isinstance(old, str) else {}
        if "class_path" not in old or key.startswith("dict_kwargs"):
            return self._assign_argument(old, key, _loaded(value), None)
        key, owner = re.sub(r"^init_args(\.|$)", "", key), self._find(old["class_path"])
        return old | {"init_args": self._assign_argument(old.get("init_args", {}), key, value, owner)}

    def _assign_argument(self, old: Arguments, key: str, value: Any, owner: type | None) -> Arguments:
        """Gives `value` to one of the arguments of `owner`. With no `key`, it is a dict of several."""
        if not key:
            several = _loaded(value)
            require(isinstance(several, dict), f"{self.flag} needs `key: value` pairs, not {value!r}")
            for key, item in several.items():
                old = self._assign_argument(old, str(key), item, owner)
            return old
        name, _, below = key.partition(".")
        name, appends = name.removesuffix("+"), name.endswith("+")
        parameter = _parameters_of(owner).get(name, UNKNOWN)
        setting = Setting(f"{self.flag}.{name}".lstrip("."), parameter.annotation, self.follows_saved)
        earlier = old.get(name, setting._as_held(parameter.default))
        if appends:
            held = _as_list(earlier) + _as_list(setting.assign(None, "", value))
        else:
            held = setting.assign(earlier, below, value)
        # jsonargparse lets null through for a setting of any type.
        takes_null = parameter.default is None or NoneType in setting.types or parameter.annotation in UNTYPED
        require(
            held is not None or takes_null, f"{setting.flag} is empty or null: give it a value, or leave it out"
        )
        return old | {name: held}

    def _as_held(self, default: Any) -> Any:
        """A default's class, but none of its arguments."""
        if self._bases_of(type(default)):
            return {} if is_dataclass(default) else {"class_path": type(default).__name__}
        return None if default is inspect.Parameter.empty else default

    def _change_class(self, old: Any, name: str) -> Arguments:
        """A class keeps the given arguments of the one before it, if it has the same base and takes them too."""
        require(isinstance(name, str), f"{self.flag}.class_path must name a class, not {name!r}")
        old = old if isinstance(old, dict) else {}
        earlier, new = self._find(old.get("class_path", "")), self._find(name)
        chosen = {"class_path": new.__name__ if new and "." not in name else name}
        if earlier is new:
            return old | chosen
        if not self._bases_of(earlier) & self._bases_of(new):
            return chosen
        untyped = describe(defaults_of(earlier).as_dict()).items() if self.follows_saved else ()
        taken = [*defaults_of(new).as_dict(), *inspect.signature(new).parameters]
        kept = {key: x for key, x in old.get("init_args", {}).items() if key in taken and (key, x) not in untyped}
        return chosen | {"init_args": kept} if kept else chosen

    def _bases_of(self, candidate: Any) -> set[type]:
        """Those of the setting's classes that `candidate` derives from."""
        return self.classes.intersection(getattr(candidate, "__mro__", ()))

    def _find(self, name: str) -> Any:
        """The class that `name` stands for here, however it is typed, and ours before any other."""
        if "." in name:
            with suppress(UsageError):  # The parser will say so.
                found = import_object(self.flag, name)
                return found if self._bases_of(found) else None
        known = [
            x for base in self.classes for x in get_all_subclasses(base) if _letters(x.__name__) == _letters(name)
        ]
        return max(known, key=lambda each: each.__module__.startswith("cl_replay."), default=None)


def with_defaults(given: Any, default: Any = None) -> Any:
    """Parsed settings with all that was not given, taken from `default` or from the class that they name."""
    if isinstance(given, list):
        return [with_defaults(each) for each in given]
    if not isinstance(given, Namespace):
        return given
    whole = default.clone() if isinstance(default, Namespace) else Namespace()
    if "class_path" in given and given["class_path"] != whole.get("class_path"):
        arguments = defaults_of(import_object("class_path", given["class_path"])).clone()
        # Sweeps' keys hold an empty `init_args` just where the default class has arguments.
        whole = (
            Namespace(class_path=None, init_args=arguments) if arguments or "init_args" in whole else Namespace()
        )
    for name, value in given.items(branches=True, nested=False):
        whole[name] = with_defaults(value, whole.get(name))
    return whole


@cache
def defaults_of(owner: Any) -> Namespace:
    """Those of a class's arguments, and of the ones that it hands on to its bases."""
    parser = ArgumentParser()
    if isinstance(owner, type):
        required = {
            name for name, each in inspect.signature(owner).parameters.items() if each.default is each.empty
        }
        parser.add_class_arguments(owner, skip=required, fail_untyped=False)
    return parser.get_defaults()


@cache
def _parameters_of(owner: Any) -> dict[str, inspect.Parameter]:
    parameters: dict[str, inspect.Parameter] = {}
    for base in reversed(getattr(owner, "__mro__", ())):
        with suppress(NameError):  # An annotation may name what is imported for type checkers alone.
            parameters |= inspect.signature(base.__init__, eval_str=True).parameters
    return parameters


def _types_in(annotation: Any) -> list[Any]:
    """The types and words in an annotation, such as `A` and `"all"` in `list[A] | Literal["all"]`."""
    return [each for part in get_args(annotation) for each in _types_in(part)] or [annotation]


@cache
def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower().replace("+", "plus"))


def _loaded(value: Any) -> Any:
    """Text that spells a list, a dict or null, as that. The parser reads numbers, since it knows their types."""
    with suppress(UsageError):
        if isinstance(value, str) and re.match(r"\s*[\[{]|null$", value):
            return read_yaml_value(value)
    return value


def _as_list(value: Any) -> list[Any]:
    value = _loaded(value)
    return value if isinstance(value, list) else [value] if value else []
