"""The docstrings from which the API reference is made."""

import importlib
import inspect
import re
import textwrap

import docstring_parser
import pytest

MODULES = ["", ".replay", ".data", ".models", ".training", ".integrations", ".linear", ".metrics"]
PUBLIC = {
    name: getattr(module, name)
    for module in (importlib.import_module(f"cl_replay{name}") for name in MODULES)
    for name in module.__all__
}
EXAMPLES = {name: re.findall(r"```python\n(.*?) *```", each.__doc__ or "", re.S) for name, each in PUBLIC.items()}


def test_every_public_name_explains_itself_and_its_arguments():
    missing = []
    for name, each in PUBLIC.items():
        docstrings = [inspect.getdoc(kind) or "" for kind in getattr(each, "__mro__", [each])]
        explained = {x.arg_name.lstrip("*") for text in docstrings for x in docstring_parser.parse(text).params}
        if not each.__doc__:
            missing.append(name)
        if not isinstance(each, type) or (not issubclass(each, Exception) and "__init__" in vars(each)):
            missing += [f"{name}({x})" for x in inspect.signature(each).parameters if x not in explained]
    assert missing == []


@pytest.mark.parametrize("name", [name for name, examples in EXAMPLES.items() if examples])
def test_the_examples_run_and_use_what_they_show(name):
    for example in EXAMPLES[name]:
        assert name in example
        exec(textwrap.dedent(example), {"__name__": "example"})
