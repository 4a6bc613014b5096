"""The floors in pyproject.toml are true: the quick tests pass with exactly those versions."""

import subprocess
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import ROOT

pytestmark = pytest.mark.slow


def floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    return [
        f"{requirement.name}=={bound.version}"
        for requirement in map(Requirement, [*project["dependencies"], *extras])
        for bound in requirement.specifier
        if bound.operator == ">="
    ]


def test_the_quick_tests_pass_at_the_lowest_versions(tmp_path):
    venv.create("lowest", with_pip=True)
    python = tmp_path / "lowest" / "bin" / "python"
    Path("floors.txt").write_text("\n".join(floors()))
    install = [python, "-m", "pip", "install", "--quiet", "--constraint", "floors.txt"]
    subprocess.run([*install, "--editable", f"{ROOT}[dev]"], check=True)
    subprocess.run([*install, "--force-reinstall", "--no-deps", "opencv-python-headless"], check=True)
    assert subprocess.run([python, "-m", "pytest", "--numprocesses", "2"], cwd=ROOT).returncode == 0
