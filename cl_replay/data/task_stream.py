"""The data module for classification."""

import itertools
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from cl_replay.data import benchmarks, domains, storage
from cl_replay.data.corruptions import Corruption, corrupt
from cl_replay.data.layout import Layout, assign_outputs
from cl_replay.data.sources import Source, load_source
from cl_replay.data.stream import Stream, fingerprint
from cl_replay.data.tasks import Samples, Task, channel_statistics, hold_out
from cl_replay.errors import UsageError, require, require_choice, require_tasks
from cl_replay.limits import MAX_TASKS, check_samples
from cl_replay.seeding import derive_seed, generator, seeded
from cl_replay.settings import import_object

DEFAULT_TASKS = 10
DOMAINS = {"permuted": domains.permuted, "rotated": domains.rotated}


class TaskStream(Stream):
    """A data set divided into classification tasks, or an Avalanche benchmark.

    Args:
        source: digits, mnist, fashion-mnist, cifar10, cifar100, or the path of an .npz file or an image folder.
        num_tasks: By default 10, or fewer if the classes do not suffice for two in each task.
        kind: Split the classes over the tasks, or give each task all of them, permuted or rotated.
        classes_per_task: Use only this many classes in every task, or in each. By default all are shared out.
        class_order: The classes to use, in order, by label or name. By default the seed shuffles them.
        scenario: A head per task, one head over all classes so far, or one head for all tasks. By default task;
            domain if permuted or rotated; class for a benchmark without task labels.
        benchmark: In place of `source`, an Avalanche benchmark, or the path of a function that makes one.
        benchmark_args: That function's arguments.
        validation: Hold out this share of each class, and evaluate on it in place of the test set.
        augment: Crop and flip training images at random.
        image_size: Scale and crop a folder's images to this side. By default to their commonest size, up to 224.
        pad_to: Pad images with zeros to this height and width.
        corruptions: For each corrupted task, a chain such as `[rotation, "glass_blur:3"]`.
        corrupt_test: Corrupt the evaluation images too. Their labels always stay true.
        seed: For the class order, the split and the corruptions. By default the run's seed.
    """

    layout: Layout
    train: Samples
    task_ids: Tensor
    test: list[Samples]

    def __init__(
        self,
        source: str = "digits",
        num_tasks: int | None = None,
        kind: Literal["split", "permuted", "rotated"] = "split",
        classes_per_task: int | list[int] | None = None,
        class_order: list[int | str] | None = None,
        scenario: Literal["task", "class", "domain"] | None = None,
        benchmark: Any = None,
        benchmark_args: dict[str, Any] | None = None,
        validation: float = 0.0,
        augment: bool = False,
        image_size: int | None = None,
        pad_to: int | None = None,
        corruptions: dict[int, list[str] | str] | None = None,
        corrupt_test: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed)
        if isinstance(classes_per_task, list | tuple):
            listed = len(classes_per_task)
            require(0 < listed <= MAX_TASKS, f"data.classes_per_task must list 1 to {MAX_TASKS:,} tasks")
            require(kind == "split", f"data.classes_per_task: all {kind} tasks have the same, so give one number")
            require(
                num_tasks in (None, listed),
                f"data.classes_per_task lists {listed} tasks, but data.num_tasks is {num_tasks}",
            )
        fewest = min(classes_per_task) if isinstance(classes_per_task, list | tuple) else classes_per_task
        for name, count in (("num_tasks", num_tasks), ("classes_per_task", fewest), ("image_size", image_size)):
            require(count is None or count > 0, f"data.{name} must be above 0, not {count}")
        require((num_tasks or 0) <= MAX_TASKS, f"data.num_tasks may be at most {MAX_TASKS:,}, not {num_tasks}")
        require(0 <= validation < 1, f"data.validation is a share from 0 to below 1, not {validation}")
        require_choice("data.kind", kind, ["split", *DOMAINS])
        require(
            kind == "split" or scenario != "class",
            f"a {kind} stream adds no classes: set another scenario",
        )
        if scenario is not None:
            require_choice("data.scenario", scenario, ["task", "class", "domain"])
        require(
            benchmark is None
            or (source == "digits" and kind == "split" and not (num_tasks or classes_per_task or class_order)),
            "data.benchmark defines the tasks: unset data.source, num_tasks, kind, classes_per_task, class_order",
        )
        self.source = str(source)
        self.num_tasks = num_tasks
        self.kind = kind
        self.classes_per_task = classes_per_task
        self.class_order = class_order
        self.scenario = scenario
        self.benchmark = benchmark
        self.benchmark_args = benchmark_args or {}
        self.validation = validation
        self.augment = augment
        self.image_size = image_size
        self.pad_to = pad_to
        self.corrupt_test = corrupt_test
        self.corruptions = {
            int(task): [
                Corruption.parse(text, f"data.corruptions.{task}")
                for text in ([chain] if isinstance(chain, str) else chain)
            ]
            for task, chain in (corruptions or {}).items()
        }
        self._source: Source | None = None
        self._device = torch.device("cpu")
        # Once DDP has started, importing it fails in all but the first process.
        benchmarks.import_avalanche()

    def prepare_data(self) -> None:
        """Lightning calls this in one process of a node, so only that one downloads."""
        if self.benchmark is None and self._source is None and not hasattr(self, "layout"):
            self._source = load_source(self.source, self.image_size)

    def setup(self, stage: str | None = None) -> None:
        if hasattr(self, "layout"):
            return
        tasks, scenario = self.clean_tasks()
        first = tasks[0].train.x
        require(not self.augment or first.ndim == 4, "data.augment needs images")
        # A benchmark's transforms have already normalised it.
        mean, std = channel_statistics(tasks) if self.benchmark is None else ([0.0], [1.0])
        outputs = assign_outputs(tasks, scenario)
        tasks = [self.corrupted(task, number) for number, task in enumerate(tasks)]
        units = [torch.tensor(row) for row in outputs]
        self.sizes = [len(task.train.y) for task in tasks]
        self.sample_bytes = first[0].nbytes
        self.starts = [0, *itertools.accumulate(self.sizes)]
        self.train = Samples(
            storage.collect((task.train.x for task in tasks), sum(self.sizes)),
            torch.cat([unit[task.train.y] for unit, task in zip(units, tasks, strict=True)]),
        )
        self.task_ids = torch.repeat_interleave(torch.tensor(self.sizes))
        self.test = [Samples(task.test.x, unit[task.test.y]) for unit, task in zip(units, tasks, strict=True)]
        self.fingerprint = fingerprint(itertools.chain(self.train, [self.task_ids], *self.test))
        classes, names = [task.classes for task in tasks], [task.names for task in tasks]
        self.layout = Layout(list(first.shape[1:]), str(first.dtype), scenario, outputs, classes, names, mean, std)

    def to(self, device: torch.device) -> None:
        """Move the training set to the device, unless it would crowd out the network."""
        self._device = device
        if device.type == "cuda" and self.train.x.nbytes < torch.cuda.mem_get_info(device)[0] / 4:
            self.train = Samples(self.train.x.to(device), self.train.y.to(device))
            self.task_ids = self.task_ids.to(device)

    def inputs(self, rows: Tensor) -> Tensor:
        return self.train.x.index_select(0, rows).to(self._device, non_blocking=True)

    def labels(self, task: int) -> Tensor:
        return self.train.y[self.starts[task] : self.starts[task + 1]]

    def facts(self) -> dict[str, Any]:
        return {
            "scenario": self.layout.scenario,
            "evaluated_on": "validation" if self.validation else "test",
            "class_order": [label for classes in self.layout.classes for label in classes],
            "class_names": self.layout.names,
            "sample_shape": self.layout.shape,
        }

    def clean_tasks(self) -> tuple[list[Task], str]:
        """The tasks before any corruption, and their scenario."""
        if self.benchmark is None:
            source, self._source = self._source or load_source(self.source, self.image_size), None
            tasks = benchmarks.split_by_class(source, self._class_groups(source))
            scenario: str = self.scenario or ("task" if self.kind == "split" else "domain")
        else:
            with seeded(self.seed, "benchmark"):
                tasks, scenario = self._benchmark_tasks()
        if self.validation:
            rngs = (generator(self.seed, "validation", number) for number in range(len(tasks)))
            tasks = [hold_out(task, self.validation, rng) for task, rng in zip(tasks, rngs, strict=True)]
        if self.pad_to is not None:
            tasks = [replace(task, train=self._padded(task.train), test=self._padded(task.test)) for task in tasks]
        if self.kind in DOMAINS:
            # After the validation split, so that no task trains on what another holds out.
            tasks = DOMAINS[self.kind](tasks[0], self.num_tasks or DEFAULT_TASKS, self.seed)
        require_tasks("data.corruptions", self.corruptions, len(tasks))
        return tasks, scenario

    def corrupted(self, task: Task, number: int) -> Task:
        chain = self.corruptions.get(number)
        if not chain:
            return task
        seed = derive_seed(self.seed, "corruption", number)
        on_test = [step for step in chain if self.corrupt_test and step.name != "label_noise"]
        train = corrupt(task.train, chain, seed, len(task.classes))
        return replace(task, train=train, test=corrupt(task.test, on_test, seed, len(task.classes)))

    def _padded(self, samples: Samples) -> Samples:
        return Samples(pad(samples.x, self.pad_to), samples.y)

    def _benchmark_tasks(self) -> tuple[list[Task], str]:
        benchmark = self.benchmark
        if isinstance(benchmark, str):
            try:
                benchmark = import_object("data.benchmark", benchmark)(**self.benchmark_args)
            except TypeError as error:
                raise UsageError(f"data.benchmark_args: {error}") from error
        require(hasattr(benchmark, "train_stream"), "data.benchmark is not an Avalanche benchmark")
        tasks, labelled = benchmarks.read_benchmark(benchmark), benchmarks.has_task_labels(benchmark)
        reuses_labels = labelled and set(tasks[0].classes) & set(tasks[1].classes)
        require(
            not (reuses_labels and self.scenario == "class"),
            "this benchmark's tasks reuse their labels, so data.scenario must be task or domain",
        )
        return tasks, self.scenario or ("task" if labelled else "class")

    def _class_groups(self, source: Source) -> list[list[int]]:
        if self.class_order is None:
            order = torch.randperm(len(source.classes), generator=generator(self.seed, "classes")).tolist()
        else:
            known = {name: i for names in (source.names, map(str, source.classes)) for i, name in enumerate(names)}
            for label in self.class_order:
                require(str(label) in known, f"data.class_order: {self.source} has no class {label!r}")
            order = [known[str(label)] for label in self.class_order]
            require(len(set(order)) == len(order), "data.class_order names a class twice")
        if isinstance(self.classes_per_task, list | tuple):
            sizes = list(self.classes_per_task)
            require(
                sum(sizes) <= len(order),
                f"data.classes_per_task needs {sum(sizes)} classes, but there are only {len(order)}",
            )
            return [group.tolist() for group in torch.tensor(order[: sum(sizes)]).split(sizes)]
        fitting = max(1, min(DEFAULT_TASKS, len(order) // (self.classes_per_task or 2)))
        count = 1 if self.kind in DOMAINS else self.num_tasks or fitting
        needed = count * (self.classes_per_task or 1)
        require(
            needed <= len(order),
            f"data.num_tasks: {count} tasks need {needed} classes, but there are only {len(order)}",
        )
        used = order[:needed] if self.classes_per_task else order
        return [group.tolist() for group in torch.tensor(used).tensor_split(count)]


def pad(x: Tensor, side: int | None) -> Tensor:
    if side is None:
        return x
    require(x.ndim == 4 and max(x.shape[2:]) <= side, f"data.pad_to {side} cannot hold shape {tuple(x.shape[1:])}")
    down, across = side - x.shape[2], side - x.shape[3]
    check_samples("data.pad_to", [len(x), x.shape[1], side, side])
    margins = [across // 2, across - across // 2, down // 2, down - down // 2]
    rows = storage.chunk_rows([len(x), x.shape[1], side, side])
    return storage.collect((functional.pad(part, margins) for part in x.split(rows)), len(x))
