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
    """A Lightning data module that divides a labelled data set into a sequence of classification tasks.

    Give it to `Trainer.fit` with a `Classifier`. On the command line, its arguments are the `--data.` flags.

    After `setup()`, `sizes` holds each task's number of training samples. `train` holds those samples, one task
    after another, and `test[t]` holds the held-out samples of task `t`. Each has inputs `x` and labels `y`, and a
    label is the index of the network's output for that class.

    Args:
        source: The data. It can be a built-in data set: `digits`, `mnist`, `fashion-mnist`, `cifar10` or
            `cifar100`. It can be the path of an .npz file, an image folder, a list of images, a table or a folder
            of tables. It can also be a `Dataset`, a dict of them by split, or the import path of a class or
            function that makes either.
        num_tasks: The number of tasks. By default it is 10, or fewer if there are not two classes for each task. A
            table is one task by default.
        kind: How the tasks differ. `split` divides the classes among them. With `permuted` and `rotated`, every
            task has all classes, with its own order of the pixels or its own rotation.
        classes_per_task: The number of classes in every task, or a list with a number for each task. Classes that
            are left over are not used. By default all classes are divided among the tasks.
        class_order: The classes to use, in order, by label or by name. By default the seed shuffles all classes.
        scenario: Which classes a sample is classified among. With `task`, each task has its own head. With `class`,
            one head covers all classes so far. With `domain`, all tasks reuse the same outputs. The default is
            `task` for most data, and `domain` for a permuted or rotated stream. It is `class` for a table, with
            `task_by`, if `tasks` repeats a class, and for a benchmark without task labels.
        benchmark: An Avalanche benchmark, or the import path of a function that makes one. It replaces `source`.
        benchmark_args: The arguments of the function that `benchmark` names.
        validation: The share of each class's training samples to hold out. If it is above 0, the run is evaluated
            on those samples, and the test set is not used.
        augment: True crops and flips the training images at random. It can also be a transform or a list of them.
            Each is an object, the name of a torchvision transform, or a dict with `class_path` and `init_args`.
        image_size: Pictures are scaled and centre-cropped to a square with this side. By default the images of a
            folder or a list get their commonest size, up to 224 pixels.
        pad_to: Images are padded with zeros to this height and width.
        corruptions: Maps the number of a task to the corruptions to apply to it, in order, such as `[rotation,
            "glass_blur:3"]`.
        corrupt_test: Whether to corrupt the evaluation images too. Their labels are never corrupted.
        seed: Chooses the class order, the validation rows and the corruptions. By default it is the run's seed.
        splits: Says which parts of the source are `train` and `test`. Each is a folder, a file, a pair of array
            names, a key of a dict of data sets, or further arguments for a `Dataset`. Without `test`, some training
            samples are held out.
        axes: The axes of an array of samples. Use NF for feature vectors, NHW, NCHW or NHWC for images, NCL or NLC
            for series with channels, and NT for tokens. By default they are inferred from the shape.
        source_args: The arguments of the class or function that `source` names by its import path.
        fields: The two indices or keys that select the input and the label from a `Dataset`'s sample.
        standardize: Which training samples give the mean and the standard deviation: those of the `first_task`, or
            those of `all` tasks. `none` only divides bytes by 255. The default is like `first_task`, but also
            shrinks features that lie far outside that task's range. A benchmark is not standardised by default.
        mean: A fixed mean to standardise by, in place of `standardize`. Give one number, or one for each channel.
            For images of bytes, give it on the scale from 0 to 1.
        std: The standard deviation that goes with `mean`, in the same form.
        blurry: The share of each task's training samples to deal out evenly to the other tasks.
        lazy: Whether to leave the images of a folder or a list in their files, and decode them when they are
            needed. The transforms in `augment` then get the full-size pictures.
        test_transform: With `lazy`, the transforms for pictures that are not augmented, such as Resize and
            CenterCrop. By default a picture is scaled and cropped as `image_size` says.
        label: The column of a table that holds the classes.
        text: A column of texts to learn from, in place of `features`. The backbone must be a `TextEncoder`.
        image: A column of image paths to learn from, in place of `features`. They are relative to the table's
            folder.
        features: The columns of numbers and categories to learn from. By default all columns that no other setting
            names are used.
        ignore: Columns to leave out.
        categories: Columns to read as categories, even if their values look like numbers. If the `label` column is
            among them, its values are all taken for distinct classes, even if they look alike or like a quantity.
        id: The column that identifies a row, or the owner of several rows. Rows with the same id stay on the same
            side of the split. Predictions show the id, and rows can be removed by it. It is never an input.
        task_by: A column whose values each make a task. For images that are laid out as `DOMAIN/CLASS/photo.jpg`,
            `folder` makes a task of each domain.
        task_period: If the column `task_by` holds dates, the period that makes one task.
        task_order: The values of `task_by` to use, in order. By default numbers and periods are sorted, and other
            values come in the order in which they first appear.
        date_format: The format of the dates in `task_by`, such as `%d.%m.%Y`. It is needed if they can be read in
            two ways.
        separator: The character between a CSV file's columns. It is needed unless it is a comma, a semicolon, a tab
            or a bar.
        decimal: The decimal mark, a point or a comma. It is needed if a number such as 1.050 could mean two things.
        holdout: How to choose the test rows of a source that has no test split. By default they are a fifth of the
            rows, with all rows of an id on the same side, and in blocks of time if the tasks are periods. `time`
            takes blocks in the order of the rows. `none` trains on all rows, which leaves `acc_next` as the only
            score. `rows` takes every fifth row of each class regardless of ids, time and earlier runs, which can
            make the scores too high.
        imbalance: Makes the training set long-tailed. The classes shrink exponentially along the class order, so
            that the last is smaller than the first by this factor. Test sets stay whole.
        tasks: The classes of each task, such as `[[0, 1], [1, 2]]`. If a class is repeated, its rows are divided
            among its tasks.

    Example:
        ```python
        from cl_replay.data import TaskStream

        stream = TaskStream("digits", num_tasks=5, scenario="class", seed=0)
        stream.setup()
        print(stream.sizes)  # The number of training samples in each task.
        x, y = stream.test[0]  # The first task's test images and labels.
        ```
    """

    layout: Layout
    store: Store
    seen = Seen()
    """What the runs that this one extends have trained on and held out."""
    tokenized_for: Any = None
    """The settings of the backbone whose tokenizer was used for the texts."""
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
        """Returns `augment` and `test_transform`, built anew since a user may have changed one in place."""
        return {name: transforms_of(setting, name) for name, setting in self._transforms.items()}

    def arguments(self) -> dict[str, Any]:
        source, arguments = self.reading.source, super().arguments()
        arguments["source"] = source if isinstance(source, str) else object_name(source)
        normal = {name: getattr(own, "described", own) for name, own in self.transforms().items()}
        return arguments | {
            name: x for name, x in (normal | {"lazy": self.reading.lazy}).items() if name in arguments
        }

    def content(self) -> dict[str, str]:
        """Returns digests of a subclass's code, and of the code of any transforms that are not torchvision's."""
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
        """Makes the stream read its table with a checkpoint's encoding. Only later tasks can then add inputs."""
        self.reading = replace(self.reading, encoding=encoding)

    def follow(self, known: Layout, first_task: int, seen: Seen) -> None:
        """Makes the stream continue a trained model's stream.

        Args:
            known: The model's layout, which gives the form of the samples and the known classes.
            first_task: How many tasks the model has learned before these.
            seen: The rows that the earlier runs trained on and held out.
        """
        self.reading = replace(self.reading, like=known, encoding=self.reading.encoding or known.encoding)
        self.split, self.seen = replace(self.split, first_task=first_task), seen

    # Lightning's hooks.

    def prepare_data(self) -> None:
        """Reads the source. Lightning calls this in one process on each node, so only that one downloads."""
        if self.reading.benchmark is None and not hasattr(self, "layout"):
            self.read()

    def setup(self, stage: str | None = None) -> None:
        """Reads the data and builds the tasks. A trainer calls this, and calling it again does not read again.

        Args:
            stage: Lightning's stage, which makes no difference here.
        """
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
        """Returns the source, which is read on the first call."""
        if self._source is None:
            with storage.shared_by(self.trainer):
                self._source = load_source(self.reading)
        return self._source

    def divide(self, source: Source) -> list[Task]:
        """Returns the rows of each task. It also fits a table's encoding, to the training rows alone."""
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
        """Divides an extension's rows so that each keeps the side that it had in earlier runs.

        A row that an earlier run has seen does not count in `acc_next`.
        """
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
        """Returns these `rows` of each task as samples, not yet corrupted. Labels count from 0 within each task."""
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
        """Reads and divides the source, and builds the layout and the store."""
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
        """Builds the layout from `inputs`, each task's training samples. `mean` and `std` are set later."""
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
        """The training samples of all tasks, one task after another."""
        return self.store.train

    @property
    def test(self) -> list[Samples]:
        """Each task's held-out samples. With `validation`, these are the validation samples."""
        return self.store.test

    def positions(self, task: int) -> Tensor:
        """Returns the positions, in a task's training set, of the samples that the store holds. They are sorted."""
        return torch.arange(self.sizes[task])

    def labels(self, task: int) -> Tensor:
        return self.store.labels(task)

    def before_training(self, task: int) -> Samples:
        """Returns the rows on which a task is scored before it is trained. Inputs that the task adds are 0."""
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
