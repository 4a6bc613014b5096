"""Four ways to do the same training, for `benchmark.py`. Each returns its training images and its seconds."""

import contextlib
import io
import json
import logging
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision import transforms

from cl_replay.cli.main import main as cl_replay
from cl_replay.data.benchmarks import import_avalanche
from cl_replay.models import MLP, ResNet18

BATCH, ONLINE_BATCH, MEMORY = 128, 10, 500


@dataclass(frozen=True)
class Work:
    network: str
    source: str
    tasks: int
    classes: int
    device: str

    def data(self) -> tuple[torch.Tensor, torch.Tensor]:
        with np.load(self.source) as arrays:
            return torch.from_numpy(arrays["x_train"]), torch.from_numpy(arrays["y_train"])

    def model(self) -> nn.Module:
        backbone, shape, features = {
            "online": (MLP([100, 100]), [784], 100),
            "mlp": (MLP(), [784], 400),
            "resnet": (ResNet18(width=20), [3, 32, 32], 160),
        }[self.network]
        return nn.Sequential(backbone.build(shape), nn.Linear(features, self.classes)).to(self.device)

    def optimizer(self, model: nn.Module, **options) -> torch.optim.Optimizer:
        if self.network == "mlp":
            return torch.optim.Adam(model.parameters(), **options)
        rule = {"lr": 0.1} if self.network == "online" else {"lr": 0.05, "momentum": 0.9}
        return torch.optim.SGD(model.parameters(), **rule, **options)

    def clock(self) -> float:
        if self.device != "cpu":
            getattr(torch, self.device).synchronize()
        return time.perf_counter()


def ours(work: Work) -> tuple[int, float]:
    flags = {"config": "online-mnist"}
    if work.network != "online":
        flags = {"data.num_tasks": work.tasks, "data.scenario": "class", "model.learning.mixing": "share"}
        flags |= {"data.class_order": list(range(work.classes)), "model.learning.weight_decay": 0}
        flags |= {"model.buffer": "TaskBalanced", "model.buffer.capacity": MEMORY, "model.learning.epochs": 1}
    if work.network == "mlp":
        flags |= {"model.backbone": "MLP", "model.learning.optimizer": "Adam", "model.learning.lr": 0.001}
    if work.network == "resnet":
        flags |= {"model.backbone": "ResNet18", "model.backbone.width": 20}
        # These stages are so short that we would pass over the data once more, which the others do not.
        flags |= {"model.reestimate_batch_norm": False}
    flags |= {"data.source": work.source, "trainer.accelerator": work.device}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        cl_replay(["fit", f"--run_dir={folder}", *(f"--{flag}={value}" for flag, value in flags.items())])
        results = json.loads(Path(folder, "results.json").read_text())
    return results["samples_trained"], results["train_seconds"]


class Samples(torch.utils.data.Dataset):
    """Gives digits as Avalanche's MNIST does, and colour images as torchvision's CIFAR-100 does."""

    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        self.are_digits, self.targets = x.shape[1] == 1, y.tolist()
        self.data = x if self.are_digits else x.permute(0, 2, 3, 1).contiguous().numpy()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int):
        sample = self.data[index]
        return sample.float() / 255 if self.are_digits else Image.fromarray(sample), self.targets[index]


def avalanche(work: Work) -> tuple[int, float]:
    """As it comes: PyTorch's default layers, memory format and optimizer, and here with no metrics or loggers."""
    library, samples, counts = import_avalanche(), Samples(*work.data()), []
    steps = {"online": [], "mlp": [transforms.Normalize(0.13, 0.31)]}
    standard = transforms.Compose(
        steps.get(work.network, [transforms.ToTensor(), transforms.Normalize(0.48, 0.27)])
    )
    stream = library.benchmarks.nc_benchmark(
        samples, samples, work.tasks, False, shuffle=False, train_transform=standard
    ).train_stream
    model = work.model().to(memory_format=torch.contiguous_format)
    model.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    batch, half, policy = BATCH, BATCH // 2, None
    if work.network == "online":
        batch, half, policy = ONLINE_BATCH, ONLINE_BATCH, library.training.ReservoirSamplingBuffer(MEMORY)
        stream = library.benchmarks.scenarios.split_online_stream(stream, ONLINE_BATCH)
    # What its Replay strategy adds to Naive.
    replay = library.training.plugins.ReplayPlugin(MEMORY, half, half, storage_policy=policy)
    options = {"train_mb_size": batch, "device": work.device, "evaluator": None, "plugins": [replay]}
    with warnings.catch_warnings(record=True):
        learner = library.training.Naive(model=model, optimizer=work.optimizer(model), **options)
        start = work.clock()
        learner.train(stream)
    return sum(counts), work.clock() - start


def _prepared(work: Work):
    """Each step's task and batch, standardised in advance and on the device."""
    torch.backends.cudnn.benchmark = True
    x, y = work.data()
    tasks = [(y * work.tasks // work.classes == task).nonzero().flatten() for task in range(work.tasks)]
    x = x / 255 if work.network == "online" else (x - x.float().mean()) / x.float().std()
    x, y = x.to(work.device), y.to(work.device)
    layout = torch.contiguous_format if work.device == "mps" else torch.channels_last
    x = x.contiguous(memory_format=layout) if work.network == "resnet" else x.flatten(1)
    batches = (_online_batches if work.network == "online" else _mixed_batches)(tasks, work.device)
    return (
        (task, x[rows] if work.network == "resnet" else x.index_select(0, rows), y[rows]) for task, rows in batches
    )


def bare(work: Work) -> tuple[int, float]:
    """With all of our tuning, and no checkpoints or logs."""
    batches, model, images, task = _prepared(work), work.model(), 0, None
    start = work.clock()
    for own_task, x, y in batches:
        if own_task != task:
            task, optimizer = own_task, work.optimizer(model, fused=work.device != "mps")
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
        images += len(y)
    return images, work.clock() - start


class Plain(LightningModule):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work, self.model, self.images = work, work.model(), 0

    def training_step(self, batch):
        self.images += len(batch[2])
        return cross_entropy(self.model(batch[1]), batch[2])

    def configure_optimizers(self):
        return self.work.optimizer(self.model, fused=self.work.device != "mps")

    def transfer_batch_to_device(self, batch, *_):
        return batch

    def on_train_start(self) -> None:
        self.start = self.work.clock()


def lightning(work: Work) -> tuple[int, float]:
    """The bare loop's steps in a stock `Trainer` with all options off, which shows Lightning's own cost."""
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    module = Plain(work)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    with warnings.catch_warnings(record=True), contextlib.redirect_stderr(io.StringIO()):
        Trainer(accelerator=work.device, devices=1, max_epochs=1, **off).fit(module, _prepared(work))
    return module.images, work.clock() - module.start


def _mixed_batches(tasks: list[torch.Tensor], device: str):
    kept = []
    for task, rows in enumerate(tasks):
        order = rows = rows[torch.randperm(len(rows))]
        if kept:
            memory = torch.cat([old[: MEMORY // len(kept)] for old in kept])
            order = torch.stack([rows, memory[torch.randint(len(memory), rows.shape)]], 1).flatten()
        yield from ((task, batch) for batch in order.to(device).split(BATCH))
        kept.append(rows)


def _online_batches(tasks: list[torch.Tensor], device: str):
    """With a reservoir of row numbers."""
    memory, seen, rng = np.empty(MEMORY, np.int64), 0, np.random.default_rng(0)
    for task, rows in enumerate(tasks):
        for new in np.array_split(rng.permutation(rows.numpy()), -(-len(rows) // ONLINE_BATCH)):
            held = min(seen, MEMORY)
            replayed = memory[rng.choice(held, min(held, ONLINE_BATCH), replace=False)]
            yield task, torch.from_numpy(np.concatenate([new, replayed])).to(device, non_blocking=device == "cuda")
            for row, chance in zip(new.tolist(), rng.random(len(new)).tolist(), strict=True):
                place = seen if seen < MEMORY else int(chance * (seen + 1))
                if place < MEMORY:
                    memory[place] = row
                seen += 1
