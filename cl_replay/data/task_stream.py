"""The data module for classification."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from typing import Any, Literal

import torch
from more_itertools import always_iterable
from torch import Tensor

from cl_replay.common.devices import CPU, for_float64, free_bytes, send
from cl_replay.common.seeding import derive_seed, generator, seeded
from cl_replay.data import benchmarks, domains, storage, transforms
from cl_replay.data.augment import crop_and_flip, pad
from cl_replay.data.corruptions import Corruption, corrupt
from cl_replay.data.given_benchmark import read_benchmark
from cl_replay.data.image_files import ImageFiles
from cl_replay.data.increment import Increment
from cl_replay.data.layout import Layout, assign_outputs, shared_heads
from cl_replay.data.readers.axes import AXES, TOKENS
from cl_replay.data.readers.reading import Reading, require_unset
from cl_replay.data.scales import Scale, check_standardization, standardization
from cl_replay.data.setting_types import SourceSetting, TransformSetting
from cl_replay.data.sources import Source, form_of, known_name, load_source, path_of
from cl_replay.data.splitter import DEFAULT_TASKS, ClassSplitter, split_by_column
from cl_replay.data.stream import Stream, fingerprint
from cl_replay.data.tables.settings import Encoding, Period, TableSettings
from cl_replay.data.tasks import Samples, Task, blurred, hold_out, untested
from cl_replay.data.transforms import TRIED_IMAGES, Transforms
from cl_replay.errors import UsageError, require, require_choice, require_tasks
from cl_replay.settings.content import digest
from cl_replay.settings.description import describe, object_name

DOMAINS = {"permuted": domains.permuted, "rotated": domains.rotated}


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
            divides bytes by 255. By default all, and none for a benchmark.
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
        categories: Columns whose numbers stand for categories.
        id: The column that names a row or its owner, for predictions and for removal.
        task_by: A column with a task for each value, or `folder` for images laid out as `DOMAIN/CLASS/photo.jpg`.
        task_period: If that column holds dates, the period that makes a task.
        task_order: The values to use, in order. By default numbers and dates rise, and others come as first seen.
        date_format: Such as `%d.%m.%Y`. By default the year comes first, as in 2024-12-31.
        separator: Of a CSV file's columns: a character, or `tab`. By default a comma, and a tab in a .tsv file.
        decimal: The decimal mark, by default a point.
    """

    layout: Layout
    train: Samples
    test: list[Samples]
    train_features: Tensor | None = None
    test_features: list[Tensor] | None = None
    """A frozen backbone's, in the copy of the stream that its module holds."""
    first_task = 0
    """How many tasks come before those of `source`, in an extension."""
    ids: list[str] | None = None
    """Of the rows of `source` in `train`, where a table names them."""
    test_ids: list[list[str] | None]
    encoding: Encoding | None = None
    """How a table's rows become samples. It is fitted to the training rows, unless a model's is set here first."""
    tokenized_for: Any = None
    """The settings of the backbone whose tokenizer that has."""
    _augment: Transforms | None = None
    _test_transform: Transforms | None = None
    _device = CPU
    _increment: Increment | None = None
    _source: Source | None = None
    _source_fingerprint = ""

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
        augment: TransformSetting = False,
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
        task_period: Period | None = None,
        task_order: list[Any] | None = None,
        date_format: str | None = None,
        separator: str | None = None,
        decimal: str | None = None,
    ) -> None:
        super().__init__(seed)
        self.source = os.fspath(source) if isinstance(source, os.PathLike) else source
        self.num_tasks, self.kind, self.scenario = num_tasks, kind, scenario
        self.classes_per_task, self.class_order = classes_per_task, class_order
        self.benchmark, self.benchmark_args = benchmark, benchmark_args or {}
        self.validation, self.augment, self.image_size, self.pad_to = validation, augment, image_size, pad_to
        self.corruptions, self.corrupt_test, self.blurry = corruptions or {}, corrupt_test, blurry
        self.splits, self.source_args, self.fields = splits, source_args, fields
        self.standardize, self.mean, self.std = standardize, mean, std
        self.lazy, self.test_transform = lazy, test_transform
        self.label, self.text, self.image, self.id = label, text, image, id
        self.features, self.ignore, self.categories = features, ignore, categories
        self.task_by, self.task_period, self.task_order = task_by, task_period, task_order
        self.date_format, self.separator, self.decimal = date_format, separator, decimal
        self.axes = axes and axes.upper()
        self._read_augment()
        if test_transform:
            transform = Transforms(test_transform, "data.test_transform")
            self._test_transform = transform if transform.steps else None
        self._check_settings()
        if benchmark is not None:
            benchmarks.import_avalanche()  # Once DDP has started, importing it fails in all but the first process.

    def _read_augment(self) -> None:
        self._augment = None if transforms.is_flag(self.augment) else Transforms(self.augment, "data.augment")

    @property
    def lazy_images(self) -> ImageFiles | None:
        """The training inputs, once they have been read, if they stay in their files."""
        x = self.train.x if hasattr(self, "train") else None
        return x if isinstance(x, ImageFiles) else None

    def _try_out_augment(self) -> None:
        require(len(self.layout.shape) == 3, "data.augment needs images")
        if self._augment is None:
            return
        if self.lazy_images is not None:
            return self.lazy_images.try_out(self._augment)
        rows = torch.linspace(0, len(self.train.y) - 1, TRIED_IMAGES).long()
        images, scale = self.train.x[rows].cpu(), self.layout.scale
        results = self._augment.check(images, self.layout.shape)
        if scale and images.dtype != torch.uint8:
            self._augment.check_range(images, results, scale["low"], scale["high"])

    def _check_settings(self) -> None:
        self._splitter()
        self._reading()
        check_standardization(self.standardize, self.mean, self.std)
        require(self.image_size is None or self.image_size > 0, "data.image_size must be above 0")
        require(0 <= self.validation < 1, f"data.validation is a share from 0 to below 1, not {self.validation}")
        require(0 <= self.blurry < 1, f"data.blurry is a share from 0 to below 1, not {self.blurry}")
        if self.kind != "split":
            require(self.scenario != "class", f"a {self.kind} stream adds no classes: set another scenario")
            require_unset(self, f"data.kind {self.kind}", "lazy")
        if self._test_transform:
            require(self.lazy, "data.test_transform needs data.lazy true: otherwise data.image_size sets the size")
            require(not self.image_size, "data.test_transform sets the size: unset data.image_size")
        if self.lazy:
            require_unset(self, "lazy images", "pad_to", "corruptions")
        if self.axes is not None:
            require_choice("data.axes", self.axes, AXES)
        table = TableSettings.of(vars(self))
        require(
            not (table.task_by and self._splits_classes),
            "data.task_by defines the tasks: unset data.num_tasks, kind, classes_per_task and class_order",
        )
        if self.benchmark is not None:
            require(
                self.source == "digits" and not self._splits_classes and self.axes in (None, TOKENS),
                "data.benchmark defines the tasks and their samples: "
                "unset data.source, num_tasks, kind, classes_per_task, class_order and axes",
            )
            require_unset(self, "a benchmark", "splits", "source_args", "fields", "image_size", "lazy")
        require(
            not table.given or (isinstance(self.source, str) and not known_name(self.source)),
            f"data.{', data.'.join(table.given)} is for your own files: set data.source to them",
        )
        require(
            isinstance(self.benchmark, str) or not self.benchmark_args,
            "data.benchmark_args needs data.benchmark, as the path of a function",
        )
        self.chains = {
            int(task): [Corruption.parse(text, f"data.corruptions.{task}") for text in always_iterable(chain)]
            for task, chain in self.corruptions.items()
        }

    @property
    def _splits_classes(self) -> bool:
        return bool(self.num_tasks or self.classes_per_task or self.class_order) or self.kind != "split"

    @property
    def content_follows_seed(self) -> bool:  # type: ignore[override]
        return self.benchmark is not None

    def arguments(self) -> dict[str, Any]:
        source = self.source if isinstance(self.source, str) else object_name(self.source)
        arguments = {**super().arguments(), "source": source}
        if "lazy" in arguments:
            arguments["lazy"] = self.lazy or None
        if "test_transform" in arguments:
            arguments["test_transform"] = None
        return arguments | {name: each.described or False for name, each in self._transforms().items()}

    def _transforms(self) -> dict[str, Transforms]:
        given = zip(transforms.SETTINGS, (self._augment, self._test_transform), strict=True)
        return {name: each for name, each in given if each}

    def content(self) -> dict[str, str]:
        """Digests of the code of the stream's own class, and of any transforms that are not torchvision's."""
        users = {each.field: each.users_code() for each in self._transforms().values()}
        return super().content() | {name: digest(code) for name, code in users.items() if code}

    def prepare_data(self) -> None:
        """Lightning calls this in one process of a node, so only that one downloads."""
        if self.benchmark is None and self._source is None and not hasattr(self, "fingerprint"):
            self._source = self._load()

    def _load(self) -> Source:
        with self._share_of_memory():
            source = self._load_tables() or load_source(self.source, self._reading())
        self._source_fingerprint, self.source_form = source.fingerprint, source.form
        return source

    def _load_tables(self) -> Source | None:
        """None for any other kind of source."""
        table, path = TableSettings.of(vars(self)), path_of(self.source)
        is_table = path and table.is_table(path)
        require(
            is_table or not self.encoding, "the model was trained on a table's columns: give one as data.source"
        )
        if not (is_table or table.given):
            return None
        if path is None:
            raise UsageError(f"data.source: there is no file or folder at {self.source}")
        from cl_replay.data.tables.source import load_tables

        require_unset(self, path, "axes", "fields", "source_args")
        if is_table and not table.image:
            require_unset(self, path, "image_size", "lazy", "pad_to")
            require(self.mean is None, "data.mean has no meaning for a table: unset it and data.std")
            require(self.standardize != "none", "a table's numbers are always scaled: unset data.standardize")
        if table.text:
            require_unset(self, "texts", "standardize")
        return load_tables(path, table, self._reading())

    def _tokenizer(self) -> dict[str, Any]:
        backbone: Any = getattr(self.trainer and self.trainer.lightning_module, "backbone", None)
        require(
            hasattr(backbone, "tokenizer"),
            "data.text needs a model with a tokenizer: set model.backbone to TextEncoder",
        )
        self.tokenized_for = describe(backbone)
        return backbone.tokenizer()

    def content_id(self) -> str:
        if self.benchmark is not None:
            self.setup()
            return self.fingerprint
        # A named source is always the same, and need not be downloaded to know that.
        if isinstance(self.source, str) and known_name(self.source):
            return ""
        self.prepare_data()
        return self._source_fingerprint

    def follow(self, known: Layout, first_task: int) -> None:
        """Read the data for a model that has learned `known`, as the tasks from `first_task` on."""
        self._increment, self.first_task = Increment(known), first_task
        self.encoding = known.encoding

    def setup(self, stage: str | None = None) -> None:
        if not hasattr(self, "layout"):
            with self._share_of_memory():
                self._lay_out()
        self._read_augment()  # Again, since a list or a transform may have been changed in place.
        if self.augment:
            self._try_out_augment()
        if self.lazy_images is not None:
            self.lazy_images.decoder.set_augment(self._augment)

    def teardown(self, stage: str) -> None:
        if self.lazy_images is not None:
            self.lazy_images.decoder.stop_workers()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")
        super().on_exception(exception)

    def _share_of_memory(self) -> AbstractContextManager[None]:
        return storage.shared_by(self.trainer.num_devices if self.trainer else 1)

    def _lay_out(self) -> None:
        tasks, scenario = self.clean_tasks()
        inputs = [task.train.x for task in tasks]
        first = first_task = inputs[0]
        scale = Scale.of_encoded(inputs) if self.encoding else Scale.of(inputs)
        self.summary.warnings += untested(tasks, self.first_task)
        self.summary.describe_stream(tasks, scale, self.axes)
        if self.axes != TOKENS and not self.validation and not self.encoding:
            self.summary.warnings += scale.check("the test set", [task.test.x for task in tasks])
        if self._increment:
            outputs = self._increment.assign_outputs(tasks, self.summary, bool(self.class_order))
        else:
            outputs = assign_outputs(tasks, scenario)
        tasks = [self.corrupted(task, number) for number, task in enumerate(tasks)]
        self.sizes, self.sample_bytes = [len(task.train.y) for task in tasks], first[0].nbytes
        self.test = [task.test.relabelled(row) for task, row in zip(tasks, outputs, strict=True)]
        train = Samples.joined([task.train.relabelled(row) for task, row in zip(tasks, outputs, strict=True)])
        ids = [each for task in tasks for each in task.ids or ()]
        if self.blurry:
            require(not ids, "data.blurry and data.id do not go together: unset one")
            require(scenario != "task", "a blurry stream's samples have no task label: set data.scenario to class")
            train, self.sizes = blurred(train, self.sizes, self.blurry, self.seed)
            first_task = storage.divide(train.x, self.sizes)[0]
        mean, std = self._standardization(scale, first_task)
        self._hold(train, self.sizes)
        self.ids, self.test_ids = ids or None, [task.test_ids for task in tasks]
        self.fingerprint = fingerprint(itertools.chain(self.train, [self.task_ids], *self.test))
        self.layout = Layout(
            shape=list(first.shape[1:]),
            dtype=str(first.dtype),
            scenario=scenario,
            outputs=outputs,
            classes=[task.classes for task in tasks],
            names=[task.names for task in tasks],
            mean=mean,
            std=std,
            heads=shared_heads(tasks, scenario),
            from_benchmark=self.benchmark is not None,
            axes=self.summary.axes,
            scale=asdict(scale),
            is_blurry=bool(self.blurry),
            unpadded_shape=self._unpadded_shape if self.pad_to else None,
            test_transform=self._test_transform.described if self._test_transform else None,
            encoding=self.encoding,
            task_names=[task.name for task in tasks] if tasks[0].name else None,
        )

    def _hold(self, train: Samples, counts: list[int]) -> None:
        """`train` has so many rows of each task, task after task."""
        self.train, self.starts = train, [0, *itertools.accumulate(counts)]
        self.task_ids = torch.repeat_interleave(torch.tensor(counts))

    def state_dict(self) -> dict[str, Any]:
        layout = self.layout
        return {"shape": layout.shape, "dtype": layout.dtype, "class names": json.dumps(layout.names)}

    def summary_text(self) -> str:
        return self.summary.text(self.layout.scenario, self.evaluated_on)

    def warnings(self) -> list[str]:
        return list(self.summary.warnings)

    def to(self, device: torch.device) -> None:
        """Move the training set to the device, unless it would crowd out the network."""
        self._device = device
        require(
            self.train.x.dtype != torch.float64 or for_float64(device) == device,
            f"this data needs float64, which {device.type} lacks: centre it, or set trainer.accelerator to cpu",
        )
        if self.lazy:
            return
        home = device if self.train.x.nbytes < free_bytes(device) / 4 else CPU
        self.train, self.task_ids = self.train.to(home), self.task_ids.to(home)

    def view(self, ids: Tensor, rng: torch.Generator | None = None) -> Tensor:
        """Gives the inputs of these rows of `train`, on the device. With `rng` they are augmented anew."""
        return next(self.views([ids], rng))

    def views(self, batches: Sequence[Tensor], rng: torch.Generator | None = None) -> Iterator[Tensor]:
        """Gives the `view` of each of `batches`. Lazy images are decoded ahead."""
        x = self.train.x
        batches = [rows if rows.device == x.device else send(rows, x.device) for rows in batches]
        if isinstance(x, Tensor):
            inputs: Iterator[Tensor] = (x.index_select(0, rows) for rows in batches)
        elif self.lazy and self._augment and self.augment:
            inputs, rng = x.batches(batches, rng), None  # The decoder augments the full-size pictures.
        else:
            inputs = x.batches(batches)
        return (self._for_step(each, rng) for each in inputs)

    def _for_step(self, x: Tensor, rng: torch.Generator | None) -> Tensor:
        if x.device != self._device:
            x = send(x, self._device)
        if rng is None or not self.augment:
            return x
        return self._augment.on_batch(x, rng) if self._augment else crop_and_flip(x, rng)

    def positions(self, task: int) -> Tensor:
        """The rising positions in a task's training set that `train` holds."""
        return torch.arange(self.sizes[task])

    def labels(self, task: int) -> Tensor:
        return self.train.y[self.starts[task] : self.starts[task + 1]]

    def facts(self) -> dict[str, Any]:
        return {
            "scenario": self.layout.scenario,
            "evaluated_on": "validation" if self.validation else "test",
            "class_order": list(itertools.chain(*self.layout.classes)),
            "class_names": self.layout.names,
            "task_names": self.layout.task_names,
            "sample_shape": self.layout.shape,
            "source_fingerprint": self._source_fingerprint,
            "source_form": self.source_form,
            "data_summary": asdict(self.summary),
        }

    def clean_tasks(self) -> tuple[list[Task], str]:
        """The tasks before any corruption, and their scenario."""
        if self._increment:
            self._increment.check_settings(self.scenario, self.kind, self.blurry, self.image_size)
        source: Any = None
        if self.benchmark is None:
            source, self._source = self._source or self._load(), None
            self.summary, has_columns = source.summary, bool(source.tasks)
            if has_columns and not self._splits_classes:
                tasks = split_by_column(replace(source, task_names=source.task_names or [""]))
            else:
                tasks = self._splitter().split(source)
            scenario: str = self.scenario or (
                "domain" if self.kind != "split" else "class" if has_columns else "task"
            )
        else:
            with seeded(self.seed, "benchmark"):
                benchmark = benchmarks.built(self.benchmark, self.benchmark_args)
                tasks, scenario, self.summary = read_benchmark(benchmark, self.scenario)
            self.source_form = form_of(tasks[0].train.x, [(task.head, task.names) for task in tasks])
        if self.validation:
            tasks = [
                hold_out(task, self.validation, generator(self.seed, "validation", number))
                for number, task in enumerate(tasks, self.first_task)
            ]
        if source and source.tasks:
            tasks = source.encoded(tasks, self.standardize == "first_task", self._tokenizer)
            self.encoding = source.encoding
        self._unpadded_shape = list(tasks[0].train.x.shape[1:])
        if self.pad_to is not None:
            tasks = [replace(task, train=self._padded(task.train), test=self._padded(task.test)) for task in tasks]
        if self.kind in DOMAINS:
            # After the validation split, so that no task trains on what another holds out.
            tasks = DOMAINS[self.kind](tasks[0], self.num_tasks or DEFAULT_TASKS, self.seed)
        require_tasks("data.corruptions", self.chains, len(tasks))
        if self._increment:
            self.summary.warnings += self._increment.check_samples([task.train.x for task in tasks])
            scenario = self._increment.known.scenario
        return tasks, scenario

    def corrupted(self, task: Task, number: int) -> Task:
        chain = self.chains.get(number, [])
        seed = derive_seed(self.seed, "corruption", number)
        on_test = [step for step in chain if self.corrupt_test and step.name != "label_noise"]
        train = corrupt(task.train, chain, seed, len(task.classes))
        return replace(task, train=train, test=corrupt(task.test, on_test, seed, len(task.classes)))

    def _splitter(self) -> ClassSplitter:
        is_one = self._increment and not self.num_tasks and not self.classes_per_task
        count = 1 if is_one else self.num_tasks
        return ClassSplitter(self.kind, count, self.classes_per_task, self.class_order, self.seed)

    def _padded(self, samples: Samples) -> Samples:
        return Samples(pad(samples.x, self.pad_to), samples.y)

    def _standardization(self, scale: Scale, first_task: Tensor) -> tuple[list[float], list[float]]:
        if self._increment:
            return self._increment.known.mean, self._increment.known.std
        if self.encoding:
            return [0.0], [1.0]
        is_asked = self.standardize is not None or self.mean is not None
        if self.axes == TOKENS or (self.benchmark is not None and not is_asked):
            require(not is_asked, "tokens are not standardised: unset data.standardize, mean and std")
            return [0.0], [1.0]  # A benchmark's transforms have already normalised it.
        return standardization(self.standardize, self.mean, self.std, scale, first_task)

    def _reading(self) -> Reading:
        like = self._increment.known.sample_form() if self._increment else None
        settings = self.image_size, self.splits, self.axes, self.source_args, self.fields
        return Reading(*settings, like, self.lazy, self._test_transform, self.encoding)
