"""The full ResNet-18 with 120 one-step epochs: with a folder and with none, and resumed after random kills."""

import argparse
import contextlib
import io
import multiprocessing
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from benchmark import images_by_class, saved
from lightning.pytorch import Trainer

from cl_replay.cli.main import main as cl_replay
from cl_replay.cli.parser import StreamCLI
from cl_replay.data.benchmarks import import_avalanche


def with_folder(flags: list[str], folder: Path) -> None:
    start = [f"--ckpt_path={folder / 'last.ckpt'}"] if (folder / "last.ckpt").exists() else flags
    with contextlib.redirect_stdout(io.StringIO()):
        cl_replay(["fit", *start, f"--run_dir={folder}"])


def with_no_folder(flags: list[str], folder: Path) -> None:
    cli = StreamCLI("fit", "", flags)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    with contextlib.redirect_stdout(io.StringIO()):
        Trainer(max_epochs=-1, accelerator="cpu", **quiet).fit(cli.build("model"), datamodule=cli.build("data"))


def seconds(run, flags: list[str], folder: Path, limit: float | None = None) -> float | None:
    """In a fork, so that imports do not count. None if it was killed at the limit."""
    process, start = (
        multiprocessing.get_context("fork").Process(target=run, args=(flags, folder)),
        time.perf_counter(),
    )
    process.start()
    process.join(limit)
    if process.is_alive():
        process.kill()
        return process.join()
    assert process.exitcode == 0
    return time.perf_counter() - start


def weights(folder: Path) -> dict[str, torch.Tensor]:
    return torch.load(folder / "last.ckpt")["state_dict"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--width", type=int, default=64, help="of the ResNet")
    args = parser.parse_args()
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    import_avalanche()
    with tempfile.TemporaryDirectory() as root:
        flags = [f"--data.source={saved(root, images_by_class(None, 4, 2, (3, 32, 32)), 2)}", "--data.num_tasks=2"]
        flags += ["--model.learning.epochs=60", "--model.learning.lr=0.001", "--trainer.accelerator=cpu"]
        flags += [f"--model.backbone.width={args.width}"]
        ratios, whole = [], Path(root, "whole")
        for _ in range(args.rounds):
            shutil.rmtree(whole, ignore_errors=True)
            total = seconds(with_folder, flags, whole)
            ratios.append(total / seconds(with_no_folder, flags, whole))
        print(
            f"{total:.1f} s; command line / no folder: "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )
        rng, kills, runs = random.Random(0), 0, 0
        while kills < args.kills:
            broken, runs = Path(root, f"broken-{runs}"), runs + 1
            while not seconds(
                with_folder, flags, broken, rng.uniform(0, 0.8 * total) if kills < args.kills else None
            ):
                kills += 1
            found, expected = weights(broken), weights(whole)
            assert all(torch.equal(found[name], expected[name]) for name in expected), "a resumed run differs"
            shutil.rmtree(broken)
        print(f"{kills} kills in {runs} runs, of which none ended with other weights than the unbroken run")


if __name__ == "__main__":
    main()
