"""The engine stays a few small objects, and the table of settings stays whole."""

import inspect

import pytest

from cl_replay.cli.parser import StreamCLI
from cl_replay.data import TaskStream
from cl_replay.setting_table import CLASS, SETTINGS, UNSAVED, flags
from cl_replay.training import Classifier, ExtendedStream, OwnModel, Regressor

OWNERS = {"model": (Classifier, OwnModel, Regressor), "data": (TaskStream, ExtendedStream)}


@pytest.mark.parametrize("part", OWNERS)
def test_each_setting_has_a_row_and_each_row_a_setting(part):
    arguments = {f"{part}.{name}" for owner in OWNERS[part] for name in inspect.signature(owner).parameters}
    rows = {flag for flag in SETTINGS if flag.startswith(f"{part}.") and flag.count(".") == 1}
    assert arguments - {f"{part}.settings"} == rows - {"data.truths"}


def test_the_other_rows_are_flags_of_the_command_line():
    config = StreamCLI("fit", "", []).config
    assert all(flag in config for flag in SETTINGS if flag.startswith("trainer.") or flag in flags(UNSAVED))
    for flag, value in config["model.init_args"].as_dict().items():
        assert f"model.{flag}" in flags(CLASS) or not (isinstance(value, dict) and "class_path" in value)
