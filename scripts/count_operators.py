"""The operator calls of a training step, and its waits for a GPU. Neither depends on the machine's speed."""

import argparse
import contextlib
import io
import statistics
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from benchmark import images_by_class, saved
from benchmark_contestants import Work, bare, ours
from lightning.pytorch import Callback, Trainer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

from cl_replay.cli.parser import StreamCLI

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from pretend_gpu import Gpu

WORKS = {"online": (10, (1, 28, 28), 200), "mlp": (10, (1, 28, 28), 320), "resnet": (6, (3, 8, 8), 128)}
"""Classes, the shape of a sample, and the samples of a class."""
PRESETS = [
    *(
        "demo",
        "cifar100-5x5",
        "table1-clean",
        "cifar100-best",
        "cifar100-task-il",
        "cifar100-class-il",
        "cifar100-b0",
    ),
    *("pycil-replay", "pycil-icarl", "pycil-wa", "split-mnist", "online-mnist", "online-mnist-derpp"),
    *("online-mnist-clser", "permuted-mnist", "online-cifar100", "online-cifar100-scr", "table"),
]


class Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.__name__)
        return operator(*args, **kwargs or {})


def calls_of_work(contestant, network: str, folder: str) -> float:
    """What each further step adds, from a stream and one twice as long. So work done ahead of a step counts too."""
    (classes, shape, count), totals = WORKS[network], []
    by_class = images_by_class(None, classes, 2 * count, shape)
    for size in (count, count, 2 * count):  # The first run fills caches.
        work, steps = Work(network, saved(folder, by_class, size), classes // 2, classes, "cpu"), []
        with Calls() as calls, register_optimizer_step_post_hook(lambda *_, steps=steps: steps.append(1)):
            contestant(work)
        totals.append((Counter(calls.names), len(steps)))
    (few, few_steps), (many, many_steps) = totals[1:]
    return (many.total() - few.total()) / (many_steps - few_steps)


def step_of_preset(name: str, folder: str) -> tuple[int, int]:
    """The median calls and waits of a step that learns the second task, on a pretend GPU and small images."""
    shape = (1, 28, 28) if "mnist" in name else (3, 32, 32)
    flags = {
        "data.source": saved(folder, images_by_class(None, 4, 12, shape), 12),
        "data.class_order": [0, 1, 2, 3],
    }
    flags |= {"data.num_tasks": 2, "data.classes_per_task": "null", "data.corruptions": "null"}
    flags |= {"model.learning.epochs": 1, "model.learning.batch_size": 4, "model.first_task": "null"}
    cli = StreamCLI(
        "fit", "", [f"--config={name}", "--model.replay=Concurrent", *(f"--{k}={x}" for k, x in flags.items())]
    )
    gpu, calls, marks = Gpu(), Calls(), []

    class Mark(Callback):
        def on_train_batch_start(self, trainer, module, *args):
            if module.cursor.task:
                marks.append((len(calls.names), gpu.waits.total()))

    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
    }
    model, stream = cli.build("model"), cli.build("data")
    with gpu.active(), calls:
        Trainer(max_epochs=-1, callbacks=[Mark()], **quiet, **gpu.trainer_flags()).fit(model, datamodule=stream)
    return tuple(int(statistics.median_low(each)) for each in np.diff(marks, axis=0).T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="*", choices=list(WORKS), default=list(WORKS))
    parser.add_argument("--presets", nargs="*", default=PRESETS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        print("| work | ours | bare loop |\n|---|---:|---:|")
        for network in args.works:
            own, least = (calls_of_work(each, network, folder) for each in (ours, bare))
            print(f"| {network} | {own:.1f} | {least:.1f} |", flush=True)
        print("\n| preset | calls | waits |\n|---|---:|---:|")
        for name in args.presets:
            with contextlib.redirect_stdout(io.StringIO()):
                calls, waits = step_of_preset(name, folder)
            print(f"| `{name}` | {calls:,} | {waits} |", flush=True)


if __name__ == "__main__":
    main()
