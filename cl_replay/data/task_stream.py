"""The data module for classification. It builds a source, a split and a store from its arguments."""

import itertools
import json
import os
from dataclasses import asdict, replace
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from cl_replay.common.limits import MAX_TASKS
from cl_replay.data import benchmarks, storage
from cl_replay.data.layout import Layout
from cl_replay.data.loading import kind_of, load_source
from cl_replay.data.outputs import first_outputs, further_outputs, shared_heads
from cl_replay.data.preparation import Preparation
from cl_replay.data.readers.reading import Reading
from cl_replay.data.scales import Scale, Standardization
from cl_replay.data.seen import Seen, sample_hashes
from cl_replay.data.setting_types import Share, SourceSetting, TransformSetting
from cl_replay.data.source import Source
from cl_replay.data.split import Split
from cl_replay.data.store import Store
from cl_replay.data.stream import Stream, fingerprint
from cl_replay.data.tasks import Samples, Task, positions_in
from cl_replay.data.transforms import SETTINGS, Transforms, transforms_of
from cl_replay.errors import listed, require, require_tasks
from cl_replay.settings.content import digest
from cl_replay.settings.description import describe, from_settings, object_name
from cl_replay.settings.type_checks import Range


class TaskStream(Stream):
    """A data set divided into classification tasks, or an Avalanche benchmark.

    Args:
        source: digits, mnist, fashion-mnist, cifar10, cifar100; an .npz file; a folder or a list of images; a
            table, or a folder of them; a Dataset, a dict of them by split, or the import path of what makes one.
        num_tasks: By default 10, or fewer if the classes do not suffice for two in each task. For a table, one.
        kind: Split the classes over the tasks, or give each task all of them, permuted or rotated.
        classes_per_task: Use only this many classes in every task, or in each. By default all are shared out.
        class_order: The classes to use, in order, by label or name. By default the seed shuffles them.
        scenario: A head per task, one head over all classes so far, or one head for all tasks. By default task;
            domain if permuted or rotated; class for a table, with `task_by`, or if a benchmark has no task labels.
        benchmark: In place of `source`, an Avalanche benchmark, or the path of a function that makes one.
        benchmark_args: That function's arguments.
        validation: Hold out this share of each class, and evaluate on it in place of the test set.
        augment: True crops and flips training images at random. Or a transform, or a list of them: objects, names
            from torchvision, or `class_path` and `init_args`.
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
            divides bytes by 255. By default as `first_task`, with features far outside its range drawn in.
            A benchmark is not standardised by default.
        mean: In place of `standardize`: one number, or one for each channel. Bytes count as 0 to 1.
        std: With `mean`, likewise.
        blurry: This share of each task's training samples arrives in the other tasks, evenly.
        lazy: Leave the images of a folder or a list in their files. `augment` then acts on the full-size pictures.
        test_transform: With `lazy`, what makes a sample of a picture wherever it is not augmented, such as Resize
            and CenterCrop. By default it is scaled and cropped as `image_size` says.
        label: A table's column of classes.
        text: Its column of texts, for a `TextEncoder`.
        image: Its column of paths of images, which start from the table's folder.
        features: Its columns of numbers and categories to learn from. By default all the others.
        ignore: Columns not to learn from.
        categories: Columns whose values are names, even if they look like numbers or like each other.
        id: The column that names a row or its owner, for the split, for predictions and for removal.
        task_by: A column with a task for each value, or `folder` for images laid out as `DOMAIN/CLASS/photo.jpg`.
        task_period: If that column holds dates, the period that makes a task.
        task_order: The values to use, in order. By default numbers and dates rise, and others come as first seen.
        date_format: Such as `%d.%m.%Y`, for dates that could be read in two ways.
        separator: Of a CSV file's columns, if it is none of a comma, a semicolon, a tab and a bar.
        decimal: The decimal mark, for a file in which a number such as 1.050 could mean two things.
        holdout: The test rows of a source that has no test split. By default a fifth of the rows, in blocks of time
            if the tasks are periods, and with each id on one side. `time` takes blocks in the order of the rows.
            `none` trains on all rows, and relies on `acc_next`. `rows` takes every fifth row of each class,
            whatever its id, its time or an earlier run's choice, which can make the scores too high.
        imbalance: Makes a long tail. The training classes shrink along the class order, by this factor in all.
        tasks: The classes of each task, such as `[[0, 1], [1, 2]]`. A repeated class's rows are divided.
    """

    layout: Layout
    store: Store
    seen = Seen()
    """What the runs that this one extends have trained on and held out."""
    tokenized_for: Any = None
    """The settings of the backbone whose tokenizer has read the texts."""
    _source: Source | None = None

    def __init__(
        self,
        source: SourceSetting = "digits",
        num_tasks: Annotated[int | None, Range(above=0, at_most=MAX_TASKS)] = None,
        kind: Literal["split", "permuted", "rotated"] = "split",
        classes_per_task: Annotated[int | list[int] | None, Range(above=0)] = None,
        class_order: list[int | str] | None = None,
        scenario: Literal["task", "class", "domain"] | None = None,
        benchmark: Any = None,
        benchmark_args: dict[str, Any] | None = None,
        validation: Share = 0.0,
        augment: TransformSetting = False,
        image_size: Annotated[int | None, Range(above=0)] = None,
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
        blurry: Share = 0.0,
        lazy: bool | None = None,
        test_transform: TransformSetting | None = None,
        label: str | None = None,
        text: str | None = None,
        image: str | None = None,
        features: list[str] | None = None,
        ignore: list[str] | None = None,
        categories: list[str] | None = None,
        id: str | None = None,
        task_by: str | None = None,
        task_period: Literal["day", "week", "month", "quarter", "year"] | None = None,
        task_order: list[Any] | None = None,
        date_format: str | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        holdout: Literal["time", "none", "rows"] | None = None,
        imbalance: Annotated[float | None, Range(at_least=1)] = None,
        tasks: list[list[int | str]] | None = None,
    ) -> None:
        given = dict(locals())
        super().__init__(seed)
        given |= {"seed": self.seed, "source": os.fspath(source) if isinstance(source, os.PathLike) else source}
        self._transforms = {name: given[name] for name in SETTINGS}
        given |= {"lazy": lazy or None, "benchmark_args": benchmark_args or None, **self.transforms()}
        self.reading, self.split = from_settings(Reading, given), from_settings(Split, given)
        self.preparation, self.scaling = from_settings(Preparation, given), from_settings(Standardization, given)
        self.scenario = scenario
        require(kind == "split" or scenario != "class", f"a {kind} stream adds no classes: set another scenario")
        require(
            not (self.split.by_classes and (task_by or benchmark is not None)),
            f"data.{'task_by' if task_by else 'benchmark'} defines the tasks: "
            "unset data.num_tasks, kind, classes_per_task, class_order and tasks",
        )
        if benchmark is not None:
            benchmarks.import_avalanche()  # Once DDP has started, importing it fails in all but the first process.

    # The settings.

    def transforms(self) -> dict[str, Any]:
        """Built anew each time, since a list or a transform may have been changed in place."""
        return {name: transforms_of(setting, name) for name, setting in self._transforms.items()}

    def arguments(self) -> dict[str, Any]:
        source, arguments = self.reading.source, super().arguments()
        arguments["source"] = source if isinstance(source, str) else object_name(source)
        normal = {name: getattr(own, "described", own) for name, own in self.transforms().items()}
        return arguments | {
            name: x for name, x in (normal | {"lazy": self.reading.lazy}).items() if name in arguments
        }

    def content(self) -> dict[str, str]:
        """Digests of the code of the stream's own class, and of any transforms that are not torchvision's."""
        own = {name: each.users_code() for name, each in self.transforms().items() if isinstance(each, Transforms)}
        return super().content() | {f"data.{name}": digest(code) for name, code in own.items() if code}

    @property
    def content_follows_seed(self) -> bool:  # type: ignore[override]
        return self.reading.benchmark is not None

    def content_id(self) -> str:
        if self.content_follows_seed:
            self.setup()
            return self.fingerprint
        # A named source is always the same, and need not be downloaded to know that.
        return "" if kind_of(self.reading) == "a data set that has a name" else self.read().fingerprint

    def use_encoding(self, encoding: dict[str, Any] | None) -> None:
        """Has a table read as a checkpoint's model reads it. Only tasks that it has not met can add inputs."""
        self.reading = replace(self.reading, encoding=encoding)

    def follow(self, known: Layout, first_task: int, seen: Seen) -> None:
        """Has the data read for a trained model, as its tasks from `first_task` on."""
        self.reading = replace(self.reading, like=known, encoding=self.reading.encoding or known.encoding)
        self.split, self.seen = replace(self.split, first_task=first_task), seen

    # Lightning's hooks.

    def prepare_data(self) -> None:
        """Lightning calls this in one process of a node, so only that one downloads."""
        if self.reading.benchmark is None and not hasattr(self, "layout"):
            self.read()

    def setup(self, stage: str | None = None) -> None:
        if not hasattr(self, "layout"):
            with storage.shared_by(self.trainer):
                self.lay_out()
            self._source = None
        self.store.set_augment(augment := self.transforms()["augment"])
        require(not augment or len(self.layout.shape) == 3, "data.augment needs images")
        if isinstance(augment, Transforms):
            augment.try_on(self.train.x, self.layout.training_scale())

    def teardown(self, stage: str) -> None:
        if hasattr(self, "store") and self.store.files is not None:
            self.store.files.decoder.stop_workers()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")
        super().on_exception(exception)

    def state_dict(self) -> dict[str, Any]:
        return {
            "shape": self.layout.shape,
            "dtype": self.layout.dtype,
            "class names": json.dumps(self.layout.names),
        }

    # From the source to the store.

    def read(self) -> Source:
        if self._source is None:
            with storage.shared_by(self.trainer):
                self._source = load_source(self.reading)
        return self._source

    def divide(self, source: Source) -> list[Task]:
        """The rows of each task. A table's encoding is fitted on the way, to the training rows alone."""
        encoding, first = self.reading.encoding, self.split.first_task
        tasks = self._divide_after_earlier_runs(source) if first else self.split.divide(source)
        for number, task in enumerate(tasks, first):
            require(len(task.train), f"task {number} has no row to train on, since all are held out")
        if hasattr(source.x, "fit"):
            self.use_encoding(source.x.fit(encoding, tasks, first, at_once=self.scaling.standardize == "all"))
        elif self.reading.text and not encoding:
            backbone: Any = getattr(self.trainer and self.trainer.lightning_module, "backbone", None)
            require(
                hasattr(backbone, "tokenizer"), "data.text needs a tokenizer: set model.backbone to TextEncoder"
            )
            self.tokenized_for = describe(backbone)
            self.use_encoding({"tokenizer": backbone.tokenizer()})
        return tasks

    def _divide_after_earlier_runs(self, source: Source) -> list[Task]:
        """Each row keeps the side that it had, and one that is repeated does not count for the next period."""
        encoding = self.reading.encoding
        whole = self.preparation.varied(source.samples(torch.arange(len(source.y)), encoding))[0]
        hashes = sample_hashes([whole.x], encoding)
        tasks = self.split.divide(source, self.seen.sides(hashes, self.seen.id_hashes(whole.ids)))
        if (is_repeat := self.seen.repeats(hashes)).any():
            for task in tasks:
                rows = task.test if task.next is None else task.next
                task.next = rows[~is_repeat[rows]]
        return tasks

    def samples(self, source: Source, tasks: list[Task], rows: list[Tensor]) -> list[Samples]:
        """Some rows of each task, not yet corrupted. Their labels count from 0 within the task."""
        whole, sizes = source.samples(torch.cat(rows), self.reading.encoding), list(map(len, rows))
        widths, found = (self.reading.encoding or {}).get("widths"), []
        for number, (task, part) in enumerate(zip(tasks, whole.divided(sizes), strict=True), self.split.first_task):
            if widths:
                part.x[:, widths[number] :] = 0  # These inputs come with later tasks.
            found += self.preparation.varied(replace(part, y=positions_in(task.classes, part.y)))
        return found

    def _finished(self, parts: list[Samples], is_test: bool) -> list[Samples]:
        return [self.preparation.finished(part, n, self.layout.outputs[n], is_test) for n, part in enumerate(parts)]

    def lay_out(self) -> None:
        source = self.read()
        tasks, self.summary = self.divide(source), source.summary
        train = self.samples(source, tasks, [task.train for task in tasks])
        test = self.samples(source, tasks, [task.test for task in tasks])
        self.layout = layout = self._layout(source, tasks * self.preparation.variations, [x for x, _ in train])
        self.summary.describe(layout, train, test)
        upcoming = [task.next for task in tasks if task.next is not None]
        require(
            self.summary.used["test"] or (upcoming and self.split.holdout == "none"),
            "no row is held out: add rows, or set data.validation or data.holdout",
        )
        if layout.encoding:
            source.x.remark(layout.encoding)
        elif source.is_test.any() and not self.split.validation:
            self.summary.warnings += layout.check("the test set", [x for x, _ in test])
        first_task, self.sizes = train[0].x, [len(y) for _, y in train]
        whole = Samples.joined(self._finished(train, is_test=False))
        if self.split.blurry:
            require(layout.scenario != "task", "a blurry stream has no task labels: set data.scenario to class")
            whole, self.sizes = self.split.blurred(whole, self.sizes)
            first_task = whole.divided(self.sizes)[0].x
        if not self.reading.like:
            self.scaling.fit(layout, first_task)
        test = self._finished(test, is_test=True)
        ahead = self._finished(self.samples(source, tasks, upcoming), is_test=True) if upcoming else test
        self.store, self.sample_bytes = Store(whole, self.sizes, test, ahead), first_task[0].nbytes
        self.fingerprint = fingerprint(itertools.chain(whole, [self.store.task_ids], *test))
        self.source_fingerprint, self.source_form = source.fingerprint, source.form

    def _layout(self, source: Source, tasks: list[Task], inputs: list[Any]) -> Layout:
        """`inputs` has each task's training samples. The mean and the deviation are left to `scaling`."""
        reading = self.reading
        require_tasks("data.corruptions", self.preparation.chains, len(tasks))
        if known := reading.like:
            require(
                self.scenario in (None, known.scenario), f"the run's scenario is {known.scenario}, and must stay so"
            )
            self.summary.warnings += known.check("the new data", inputs)
            scenario, outputs = known.scenario, further_outputs(known, source, tasks)
        else:
            scenario = self.scenario or self.split.scenario or source.scenario
            outputs = first_outputs(source, tasks, scenario)
        return Layout(
            shape=list(inputs[0].shape[1:]),
            dtype=str(inputs[0].dtype),
            scenario=scenario,
            outputs=outputs,
            classes=[[source.classes[label] for label in task.classes] for task in tasks],
            names=[[source.names[label] for label in task.classes] for task in tasks],
            mean=[0.0],
            std=[1.0],
            heads=shared_heads(tasks, scenario),
            from_benchmark=reading.benchmark is not None,
            is_blurry=bool(self.split.blurry),
            axes=self.summary.axes,
            scale=asdict(Scale.of(inputs, is_encoded=bool(reading.encoding))),
            unpadded_shape=list(source.x.shape[1:]) if self.preparation.pad_to else None,
            test_transform=reading.test_transform and reading.test_transform.described,
            encoding=reading.encoding,
            task_names=[task.name for task in tasks] if tasks[0].name else None,
        )

    # What a module asks for.

    @property
    def train(self) -> Samples:
        return self.store.train

    @property
    def test(self) -> list[Samples]:
        return self.store.test

    def positions(self, task: int) -> Tensor:
        """The rising positions in a task's training set that the store holds."""
        return torch.arange(self.sizes[task])

    def labels(self, task: int) -> Tensor:
        return self.store.labels(task)

    def before_training(self, task: int) -> Samples:
        """The rows on which a task is scored before it is trained, with only the inputs known until then."""
        samples = self.store.next[task]
        if widths := self.layout.widths:
            return replace(samples, x=samples.x * (torch.arange(widths[-1]) < widths[task - 1]))
        return samples

    @property
    def looks_forward(self) -> bool:  # type: ignore[override]
        return bool(self.reading.task_period or self.split.first_task) or self.split.holdout in ("time", "none")

    def summary_text(self) -> str:
        return self.summary.text(self.layout.scenario, self.evaluated_on)

    def warnings(self) -> list[str]:
        layout, warnings, first = self.layout, list(self.summary.warnings), self.split.first_task
        if not self.summary.used.get("test"):
            return warnings
        tested = set(torch.cat([test.y for test in self.test]).unique().tolist())
        trained = set(itertools.chain(*layout.outputs[first:]))
        if untested := {name for name, output in layout.named_outputs if output in trained - tested}:
            warnings.append(
                f"No test sample is of the classes {listed(sorted(untested))}, so no accuracy covers them."
            )
        if empty := [task for task, test in enumerate(self.test[first:], first) if not len(test.y)]:
            warnings.append(f"Task {listed(empty)} has no test sample, so every mean over its accuracy is null.")
        return warnings

    @property
    def evaluated_on(self) -> str:
        return "validation" if self.split.validation else "test"

    def facts(self) -> dict[str, Any]:
        return {
            "scenario": self.layout.scenario,
            "evaluated_on": self.evaluated_on,
            "looks_forward": self.looks_forward,
            "class_order": list(itertools.chain(*self.layout.classes)),
            "class_names": self.layout.names,
            "task_names": self.layout.task_names,
            "sample_shape": self.layout.shape,
            "source_fingerprint": self.source_fingerprint,
            "source_form": self.source_form,
            "data_summary": asdict(self.summary),
        }
