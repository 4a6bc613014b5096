"""The package as users get it. Each test installs it into a folder of its own, beside our dependencies."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, results, run_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_presets_and_the_demo_work_outside_the_checkout(way, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    package = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", "dist", ROOT], check=True)
        [package] = Path("dist").glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", "site", package], check=True)
    env = {"PYTHONPATH": str(tmp_path / "site")}
    folder, _ = run_python("-c", "from cl_replay.common.presets import FOLDER; print(FOLDER)", env=env)
    assert Path(folder.strip()).is_relative_to(tmp_path)
    printed, _ = run_python("site/bin/cl-replay", "fit", "--config", "cifar100-cpu", "--print_config", env=env)
    assert "stem: 3x3-stride2" in printed
    out, err = run_python("site/bin/cl-replay", "fit", "--run_dir", "demo", env=env)
    assert ("(review)" in out, err) == (True, "")
    assert results("demo")["acc"] > 0.85
