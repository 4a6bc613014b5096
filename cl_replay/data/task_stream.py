"""The data module for classification."""

import itertools
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.utils.data import Dataset

from cl_replay.data import benchmarks, domains, storage
from cl_replay.data.augment import pad
from cl_replay.data.axes import AXES, TOKENS
from cl_replay.data.blurry import blurred
from cl_replay.data.class_groups import DEFAULT_TASKS, check_counts, class_groups
from cl_replay.data.corruptions import Corruption, corrupt
from cl_replay.data.given_benchmark import read_benchmark
from cl_replay.data.layout import Layout, assign_outputs, shared_heads
from cl_replay.data.reading import Reading
from cl_replay.data.sample_stream import SampleStream
from cl_replay.data.scales import Scale
from cl_replay.data.sources import Source, known_name, load_source
from cl_replay.data.standardization import check_standardization, standardization
from cl_replay.data.stream import fingerprint
from cl_replay.data.tasks import Samples, Task, hold_out, untested
from cl_replay.errors import require, require_choice, require_tasks
from cl_replay.seeding import derive_seed, generator, seeded
from cl_replay.settings import object_name

if TYPE_CHECKING:
    SourceSetting = str | os.PathLike | Dataset | Mapping[str, Dataset]
else:
    SourceSetting = str  # Given any other type, LightningCLI would read the named file as a config.

DOMAINS = {"permuted": domains.permuted, "rotated": domains.rotated}


class TaskStream(SampleStream):
    """A data set divided into classification tasks, or an Avalanche benchmark.

    Args:
        source: digits, mnist, fashion-mnist, cifar10, cifar100; an .npz file or an image folder; a Dataset, a dict
            of them by split, or the import path of what makes one.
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
        splits: What `train` and `test` are: folders, pairs of arrays, keys of a dict, or a Dataset's arguments.
        axes: What an array's axes are: NF, NHW, NCHW, NHWC, NCL or NLC for a series, or NT for tokens.
        source_args: The arguments for a source that is an import path.
        fields: Which two parts of a Dataset's sample are the input and the label.
        standardize: By the training samples of `all` tasks, by those of the `first_task`, or `none`, which only
            divides bytes by 255. By default all, and none for a benchmark.
        mean: In place of `standardize`: one number, or one for each channel. Bytes count as 0 to 1.
        std: With `mean`, likewise.
        blurry: This share of each task's training samples arrives in the other tasks, evenly.
    """

    first_task = 0
    """How many tasks come before those of `source`, in an extension."""
    _shared: Path | None = None

    def __init__(
        self,
        source: SourceSetting = "digits",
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
        splits: dict[str, Any] | None = None,
        axes: str | None = None,
        source_args: dict[str, Any] | None = None,
        fields: list[int | str] | None = None,
        standardize: Literal["all", "first_task", "none"] | None = None,
        mean: float | list[float] | None = None,
        std: float | list[float] | None = None,
        blurry: float = 0.0,
    ) -> None:
        super().__init__(seed)
        check_counts(num_tasks, classes_per_task, kind)
        require(image_size is None or image_size > 0, f"data.image_size must be above 0, not {image_size}")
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
        require(
            benchmark is None or not (splits or source_args or fields or image_size or axes not in (None, TOKENS)),
            "data.benchmark gives its own samples: unset data.splits, source_args, fields, image_size and axes",
        )
        require(benchmark is not None or not benchmark_args, "data.benchmark_args needs data.benchmark")
        if axes is not None:
            require_choice("data.axes", axes.upper(), AXES)
        self.source = os.fspath(source) if isinstance(source, os.PathLike) else source
        self.splits, self.source_args, self.fields = splits, source_args, fields
        self.standardize, self.mean, self.std, self.blurry = standardize, mean, std, blurry
        check_standardization(standardize, mean, std)
        require(0 <= blurry < 1, f"data.blurry is a share from 0 to below 1, not {blurry}")
        self.axes = axes and axes.upper()
        self.num_tasks = num_tasks
        self.kind = kind
        self.classes_per_task = classes_per_task
        self.class_order = class_order
        self.scenario = scenario
        self.benchmark = benchmark
        self.content_follows_seed = benchmark is not None
        self.benchmark_args = benchmark_args or {}
        self.validation = validation
        self.augment = augment
        self.image_size = image_size
        self._reading()  # Refuses bad settings now.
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
        self._source_fingerprint = ""
        # Once DDP has started, importing it fails in all but the first process.
        benchmarks.import_avalanche()

    def arguments(self) -> dict[str, Any]:
        source = self.source if isinstance(self.source, str) else object_name(self.source)
        return {**super().arguments(), "source": source}

    def prepare_data(self) -> None:
        """Lightning calls this in one process of a node, so only that one downloads."""
        if self.benchmark is None and self._source is None and not hasattr(self, "layout"):
            with self._own_share_of_memory():
                self._source = load_source(self.source, self._reading())

    def content_id(self) -> str:
        if self.benchmark is not None:
            self.setup()
            return self.fingerprint
        # A named source is always the same, and need not be downloaded to know that.
        if isinstance(self.source, str) and known_name(self.source):
            return ""
        self.prepare_data()
        return self._source.fingerprint if self._source else self._source_fingerprint

    def share_work(self, folder: Path) -> None:
        self._shared = folder  # Private, or it would count in the run's identity.

    def setup(self, stage: str | None = None) -> None:
        if not hasattr(self, "layout"):
            with self._own_share_of_memory():
                self._lay_out()

    def _own_share_of_memory(self) -> AbstractContextManager[None]:
        return storage.shared_by(self.trainer.num_devices if self.trainer else 1)

    def _lay_out(self) -> None:
        tasks, scenario = self.clean_tasks()
        first = tasks[0].train.x
        require(not self.augment or first.ndim == 4, "data.augment needs images")
        scale = Scale.of([task.train.x for task in tasks])
        self.summary.warnings += untested(tasks, self.first_task)
        self.summary.describe_stream(tasks, scale, self.axes)
        if self.axes != TOKENS and not self.validation:
            self.summary.warnings += scale.check("the test set", [task.test.x for task in tasks])
        outputs = self._assign_outputs(tasks, scenario)
        first_task = tasks[0].train.x
        tasks = [self.corrupted(task, number) for number, task in enumerate(tasks)]
        units = [torch.tensor(row) for row in outputs]
        self.sizes = [len(task.train.y) for task in tasks]
        self.sample_bytes = first[0].nbytes
        self.train = Samples(
            storage.collect((task.train.x for task in tasks), sum(self.sizes)),
            torch.cat([unit[task.train.y] for unit, task in zip(units, tasks, strict=True)]),
        )
        if self.blurry:
            require(scenario != "task", "a blurry stream's samples have no task label: set data.scenario to class")
            self.train, self.sizes = blurred(self.train, self.sizes, self.blurry, self.seed)
            first_task = self.train.x[: self.sizes[0]]
        mean, std = self._standardization(scale, first_task)
        self.starts = [0, *itertools.accumulate(self.sizes)]
        self.task_ids = torch.repeat_interleave(torch.tensor(self.sizes))
        self.test = [Samples(task.test.x, unit[task.test.y]) for unit, task in zip(units, tasks, strict=True)]
        self.fingerprint = fingerprint(itertools.chain(self.train, [self.task_ids], *self.test))
        classes, names = [task.classes for task in tasks], [task.names for task in tasks]
        self.layout = Layout(
            *(list(first.shape[1:]), str(first.dtype), scenario, outputs, classes, names, mean, std),
            heads=shared_heads(tasks, scenario),
            from_benchmark=self.benchmark is not None,
            axes=self.axes or self.summary.axes,
            scale=asdict(scale),
            is_blurry=bool(self.blurry),
            unpadded_shape=self._unpadded_shape if self.pad_to else None,
        )

    def facts(self) -> dict[str, Any]:
        return {
            "scenario": self.layout.scenario,
            "evaluated_on": "validation" if self.validation else "test",
            "class_order": [label for classes in self.layout.classes for label in classes],
            "class_names": self.layout.names,
            "sample_shape": self.layout.shape,
            "source_fingerprint": self._source_fingerprint,
            "data_summary": asdict(self.summary),
        }

    def clean_tasks(self) -> tuple[list[Task], str]:
        """The tasks before any corruption, and their scenario."""
        if self.benchmark is None:
            source, self._source = self._source or load_source(self.source, self._reading()), None
            self.summary, self._source_fingerprint = source.summary, source.fingerprint
            groups = class_groups(source, self.class_order, self.classes_per_task, self._task_count(), self.seed)
            tasks = benchmarks.split_by_class(source, groups)
            scenario: str = self.scenario or ("task" if self.kind == "split" else "domain")
        else:
            with seeded(self.seed, "benchmark"):
                tasks, scenario, self.summary = read_benchmark(
                    benchmarks.built(self.benchmark, self.benchmark_args), self.scenario
                )
        if self.validation:
            rngs = (generator(self.seed, "validation", self.first_task + number) for number in range(len(tasks)))
            tasks = [hold_out(task, self.validation, rng) for task, rng in zip(tasks, rngs, strict=True)]
        self._unpadded_shape = list(tasks[0].train.x.shape[1:])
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
        train = corrupt(task.train, chain, seed, len(task.classes), self._shared)
        return replace(task, train=train, test=corrupt(task.test, on_test, seed, len(task.classes), self._shared))

    def _task_count(self) -> int | None:
        return 1 if self.kind in DOMAINS else self.num_tasks

    def _assign_outputs(self, tasks: list[Task], scenario: str) -> list[list[int]]:
        return assign_outputs(tasks, scenario)

    def _padded(self, samples: Samples) -> Samples:
        return Samples(pad(samples.x, self.pad_to), samples.y)

    def _standardization(self, scale: Scale, first_task: Tensor) -> tuple[list[float], list[float]]:
        is_asked = self.standardize is not None or self.mean is not None
        if self.axes == TOKENS or (self.benchmark is not None and not is_asked):
            require(not is_asked, "tokens are not standardised: unset data.standardize, mean and std")
            return [0.0], [1.0]  # A benchmark's transforms have already normalised it.
        return standardization(self.standardize, self.mean, self.std, scale, first_task)

    def _reading(self) -> Reading:
        return Reading(self.image_size, self.splits, self.axes, self.source_args, self.fields)
