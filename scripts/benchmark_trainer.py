"""The time of `train_tasks` beside that of plain `Trainer`s on the same rows. A test set has only one row."""

import argparse
import contextlib
import io
import statistics
import tempfile
import time

import torch
from datasets import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from cl_replay import Concurrent, ReplayLoop
from cl_replay.integrations import train_tasks
from cl_replay.replay import TaskBalanced

TASKS, ROWS, SHARE = 3, 1440, 0.1


class Timed(Trainer):
    seconds = 0.0

    def train(self, **kwargs):
        start = time.perf_counter()
        super().train(**kwargs)
        Timed.seconds += time.perf_counter() - start


def run(with_replay: bool, folder: str) -> tuple[float, float]:
    """The seconds in all, and those inside `Trainer.train`."""
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=64, n_embd=96, n_layer=2, n_head=4))
    extra = 0 if with_replay else round(ROWS * SHARE / (1 - SHARE))
    tokens = [torch.randint(256, (ROWS + extra * (task > 0), 64)) for task in range(TASKS)]
    sets = [Dataset.from_dict({"input_ids": own, "labels": own}) for own in tokens]

    def trainer(data):
        options = {"num_train_epochs": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        return Timed(
            model, TrainingArguments(folder, per_device_train_batch_size=32, **options), train_dataset=data
        )

    Timed.seconds, start = 0.0, time.perf_counter()
    if with_replay:
        replay = ReplayLoop(Concurrent(), TaskBalanced(500), seed=42, memory_share=SHARE)
        train_tasks(trainer, replay, sets, [data.select([0]) for data in sets], folder)
    else:
        for data in sets:
            trainer(data).train()
    return time.perf_counter() - start, Timed.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    pairs = []
    for _ in range(parser.parse_args().repeats):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            pairs.append((run(False, folder), run(True, folder)))
    for name, values in {
        "our time over the plain trainers'": [ours[0] / plain[0] for plain, ours in pairs],
        "our time outside Trainer.train, over the plain trainers'": [
            (ours[0] - ours[1]) / plain[0] for plain, ours in pairs
        ],
    }.items():
        print(f"{name}: {statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})")


if __name__ == "__main__":
    main()
