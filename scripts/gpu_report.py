"""Run the GPU tests and a short benchmark on generated data, and print a table to paste into a report."""

import argparse
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import torch

from cl_replay.common.devices import device_name

ROOT = Path(__file__).parent.parent
TEST_SECONDS, BENCHMARK_SECONDS = 200, 250


def run(seconds: int, *arguments: str) -> tuple[bool, str]:
    """Whether it succeeded in time, and what it printed."""
    with tempfile.TemporaryFile() as out:  # Not a pipe, which a killed command's children would hold open.
        try:
            code = subprocess.run([sys.executable, *arguments], cwd=ROOT, stdout=out, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            code = 1
            out.write(f"\nStopped after {seconds} seconds.\n".encode())
        out.seek(0)
        return code == 0, out.read().decode(errors="replace")


def test_rows(selection: list[str]) -> tuple[bool, list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tests.xml")
        passed, out = run(
            TEST_SECONDS, "-m", "pytest", "-q", "tests/training/test_gpu.py", *selection, f"--junitxml={file}"
        )
        if not file.exists():
            return False, [f"| tests | {out.strip().splitlines()[-1]} |"]
        cases = [case for case in ElementTree.parse(file).iter("testcase") if case.find("skipped") is None]
    failed = [case for case in cases if case.find("failure") is not None or case.find("error") is not None]
    rows = [f"| tests passed | {len(cases) - len(failed)} of {len(cases)} |"]
    for case in failed:
        message = case[0].get("message", "").partition("\n")[0][:120].replace("|", "/")
        rows.append(f"| failed: `{case.get('name')}` | {message} |")
    return passed and bool(cases), rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="with no GPU: the pretend one's tests, and the CPU")
    rehearse, began = parser.parse_args().rehearse, time.monotonic()
    device = torch.device("cpu") if rehearse else torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        parser.error("torch finds no GPU. To try this command without one, add --rehearse")
    print("Running the tests, then the benchmark.", file=sys.stderr)
    passed, rows = test_rows(["-k", "cuda"] if rehearse else ["-m", "gpu"])
    size = ["--rounds=1", "--per_digit=300", "--per_class=10"] if rehearse else ["--rounds=3", "--per_digit=2000"]
    timed, table = run(BENCHMARK_SECONDS, "scripts/benchmark.py", f"--device={device.type}", "--threads=2", *size)
    versions = ", ".join(f"{name} {version(name)}" for name in ("cl-replay", "torch", "lightning"))
    print("| | |\n|---|---|")
    print(f"| device | {device_name(device)}{', as a rehearsal' * rehearse} |")
    print(f"| system | {platform.platform()}, Python {platform.python_version()} |\n| versions | {versions} |")
    print("\n".join([*rows, f"| minutes | {(time.monotonic() - began) / 60:.1f} |", "", table]), end="")
    sys.exit(0 if passed and timed else 1)


if __name__ == "__main__":
    main()
