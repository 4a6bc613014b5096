"""How often each similarity measure ranks a corrupted CIFAR-100 task least similar.

Trains the streams that the folder lacks, then prints the table. See docs/results.md.
"""

import argparse
import json
import logging
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from cl_replay.common.files import write_json
from cl_replay.common.seeding import seeded
from cl_replay.data import TaskStream
from cl_replay.models import ResNet18
from cl_replay.replay import FeatureDistance, GradientCosine, PerClass, Recipe, TextureDistance
from cl_replay.training import Classifier

MEASURES = {
    "GradientCosine": GradientCosine(),
    "GradientCosine, fitted head": GradientCosine(fit_new_head=True),
    "FeatureDistance": FeatureDistance(),
    "TextureDistance": TextureDistance(),
}
MAIN_KINDS = [
    ["glass_blur"],
    ["rotation", "color_swap"],
    ["elastic_transform", "pixelate"],
    ["color_swap", "gaussian_blur", "rotation"],
    ["gaussian_noise"],
    ["contrast"],
]
OTHER_KINDS = [["motion_blur"], ["jpeg_compression"], ["brightness"], ["label_noise"]]
# By seed: the corrupted task and its corruptions. Each main kind comes twice, at different positions.
STREAMS = [((seed + seed // 6) % 3, MAIN_KINDS[seed % 6]) for seed in range(12)] + [(1, k) for k in OTHER_KINDS]
NUM_TASKS = 5


class Witness(Classifier):
    """Replays concurrently, so that every measure judges the same network."""

    decisions: list[dict[str, Any]]
    corrupted: int

    def on_task_start(self) -> None:
        super().on_task_start()
        task = self.cursor.task
        if task > max(1, self.corrupted):
            self.decisions.append({"task": task, "scores": self._scores(), "other_head": self._with_other_head()})
        self.trainer.should_stop = task + 1 == NUM_TASKS

    def _scores(self) -> dict[str, list[float]]:
        task = self.cursor.task
        return {name: measure.scores(self.probe(), task, range(task)) for name, measure in MEASURES.items()}

    def _with_other_head(self) -> dict[str, list[float]]:
        heads, new = self.network.heads, self.network.owns[self.cursor.task]
        assert isinstance(heads, torch.nn.Linear)
        with seeded(self.seed, "other head", self.cursor.task):
            other = torch.nn.Linear(heads.in_features, heads.out_features).to(self.device)
        for values, own in zip(other.parameters(), heads.parameters(), strict=True):
            values.data[~new] = own.data[~new]
        self.network.heads = other
        scores = self._scores()
        self.network.heads = heads
        return scores


def run_stream(seed: int, folder: Path, source: str, epochs: int) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    corrupted, kind = STREAMS[seed]
    model = Witness(
        buffer=PerClass(30),
        backbone=ResNet18("3x3-stride2", 16),
        learning=Recipe(epochs=epochs, decay_at=(max(1, 2 * epochs // 3),)),
        evaluate="never",
        seed=seed,
    )
    model.decisions, model.corrupted = [], corrupted
    stream = TaskStream(source, num_tasks=NUM_TASKS, classes_per_task=5, corruptions={corrupted: kind}, seed=seed)
    quiet: dict[str, Any] = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    Trainer(devices=1, max_epochs=-1, enable_checkpointing=False, **quiet).fit(model, datamodule=stream)
    facts = {"format": 1, "seed": seed, "epochs": epochs, "corrupted": corrupted, "kind": kind}
    write_json(folder / f"seed{seed}.json", {**facts, "decisions": model.decisions})


def table(streams: list[dict[str, Any]]) -> str:
    def ranking(scores: list[float]) -> list[int]:
        return sorted(range(len(scores)), key=scores.__getitem__)

    def decisions(kinds: list[list[str]]) -> list[dict[str, Any]]:
        return [{**stream, **each} for stream in streams if stream["kind"] in kinds for each in stream["decisions"]]

    def found(decision: dict[str, Any], name: str) -> bool:
        scores = list(decision["scores"][name])
        return bool(scores.pop(decision["corrupted"]) < min(scores))  # A tie is a miss.

    def steady(decision: dict[str, Any], name: str) -> bool:
        return ranking(decision["scores"][name]) == ranking(decision["other_head"][name])

    def finds(label: str, kinds: list[list[str]]) -> list[str]:
        chosen = decisions(kinds)
        counts = (sum(found(decision, name) for decision in chosen) for name in MEASURES)
        return [label, str(len(chosen)), *map(str, counts), f"{sum(1 / each['task'] for each in chosen):.1f}"]

    everything = decisions(MAIN_KINDS + OTHER_KINDS)
    stable = (sum(steady(decision, name) for decision in everything) for name in MEASURES)
    rows = [
        ["corruption", "decisions", *MEASURES, "chance"],
        ["---", *["---:"] * (len(MEASURES) + 2)],
        *(finds(" + ".join(kind), [kind]) for kind in MAIN_KINDS),
        finds("**these six kinds**", MAIN_KINDS),
        *(finds(" + ".join(kind), [kind]) for kind in OTHER_KINDS),
        finds("**all ten kinds**", MAIN_KINDS + OTHER_KINDS),
        ["same ranking with another new head", str(len(everything)), *map(str, stable), "-"],
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def threshold_check(streams: list[dict[str, Any]]) -> str:
    below: dict[bool, list[bool]] = {True: [], False: []}
    threshold = TextureDistance.default_threshold
    for stream in (stream for stream in streams if stream["kind"] in MAIN_KINDS):
        for decision in stream["decisions"]:
            for task, score in enumerate(decision["scores"]["TextureDistance"]):
                below[task == stream["corrupted"]].append(score < threshold)
    corrupted, clean = (f"{sum(each)} of {len(each)}" for each in below.values())
    return (
        f"For the first six kinds, `TextureDistance` was below its threshold of {threshold} "
        f"for {corrupted} corrupted tasks, and for {clean} clean ones."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds a file for each stream")
    parser.add_argument("--source", default="cifar100", help="or an .npz file of CIFAR-100")
    parser.add_argument("--epochs", type=int, default=9, help="for each task")
    parser.add_argument("--jobs", type=int, default=1, help="streams at a time, on one thread each")
    args = parser.parse_args()
    files = [args.folder / f"seed{seed}.json" for seed in range(len(STREAMS))]
    if due := [seed for seed, file in enumerate(files) if not file.exists()]:
        args.folder.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(args.jobs, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
            list(pool.map(partial(run_stream, folder=args.folder, source=args.source, epochs=args.epochs), due))
    streams = [json.loads(file.read_text()) for file in files]
    print(table(streams), threshold_check(streams), sep="\n\n")


if __name__ == "__main__":
    main()
