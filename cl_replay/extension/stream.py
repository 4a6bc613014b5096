"""The data module of an extension: a finished run's tasks, followed by new ones."""

import inspect
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cl_replay import migrations
from cl_replay.checkpoints.run_state import RunState
from cl_replay.checkpoints.stored_memory import FILE, StoredMemory
from cl_replay.common.limits import MAX_TASKS
from cl_replay.data.decoding import Decoder
from cl_replay.data.image_files import ImageFiles
from cl_replay.data.layout import Layout
from cl_replay.data.setting_types import PathSetting, SourceSetting
from cl_replay.data.store import Store
from cl_replay.data.stream import fingerprint
from cl_replay.data.summary import Summary
from cl_replay.data.task_stream import TaskStream
from cl_replay.data.tasks import Samples
from cl_replay.errors import UsageError, listed, require
from cl_replay.extension import removal
from cl_replay.extension.old_tests import find_tests, stream_arguments
from cl_replay.replay.buffers import Everything, Memory
from cl_replay.replay.initial_weights import grown
from cl_replay.settings.description import describe, import_object
from cl_replay.settings.groups import INHERITED_DATA


def read_finished(run: str | os.PathLike) -> tuple[Path, RunState]:
    """Returns the folder and the saved state of a finished run, which is given by its folder or its checkpoint."""
    path = Path(run).expanduser().absolute()
    require(
        path.exists(), f"there is no run at {path}. If an extension needs it, set data.run, or give rows as --input"
    )
    saved = RunState.read(path / "last.ckpt" if path.is_dir() else path)
    if saved.layout is None:
        raise UsageError(f"{saved.folder} is not a classifier's run, so it cannot be extended")
    require(
        saved.cursor.task == len(saved.layout.outputs),
        f"{saved.folder} is unfinished: finish it first, by resuming its last.ckpt",
    )
    return saved.folder, saved


def inherited_settings(parent: RunState) -> dict[str, Any]:
    """Returns the data settings that an extension takes over from the run that it extends."""
    settings = {name: value for name, value in parent.arguments("data").items() if name in INHERITED_DATA}
    # `holdout: rows` is not inherited, since it could put an earlier test row on the training side.
    return settings | {"holdout": None} if settings.get("holdout") == "rows" else settings


class ExtendedStream(TaskStream):
    """The data module that `cl-replay fit --extend` trains on.

    Its first tasks are those of the finished run, and have only the samples that the run kept in its buffer. The
    tasks of the new data follow them.

    Args:
        run: The folder of the finished run.
        source: The new data, which is one task by default. Leave it out if you only want to remove something.
        remove: A file with the rows to drop from the stored memory. It is a table with their `data.id`, or holds
            the samples themselves.
        remove_classes: Classes whose samples are dropped from the stored memory. They can still be predicted.
        retire_classes: Classes whose samples are dropped from the stored memory, and which are never predicted
            again.
        **settings: Further settings of `TaskStream`, for the new data.
    """

    known: Layout
    """The layout of the finished run."""
    earlier: StoredMemory
    """The finished run's stored memory, without the rows that this run removes."""

    def __init__(
        self,
        run: PathSetting,
        source: SourceSetting | None = None,
        remove: PathSetting | None = None,
        remove_classes: list[int | str] | None = None,
        retire_classes: list[int | str] | None = None,
        **settings: Any,
    ) -> None:
        self._has_tasks = source is not None or bool(settings.get("benchmark"))
        require(
            self._has_tasks or remove or remove_classes or retire_classes,
            "an extension needs new data: set data.source",
        )
        self.run, self.remove = os.fspath(run), remove and os.fspath(remove)
        if source is None:
            source = "digits" if self._has_tasks else self.run  # A benchmark needs the default source.
        super().__init__(source, **settings)
        self.remove_classes, self.retire_classes = remove_classes, retire_classes

    def arguments(self) -> dict[str, Any]:
        defaults = {name: each.default for name, each in inspect.signature(TaskStream).parameters.items()}
        return defaults | super().arguments()

    def prepare_data(self) -> None:
        self._read_parent()
        if self._has_tasks:
            super().prepare_data()

    def content_id(self) -> str:
        self.setup()
        return self.fingerprint

    def lay_out(self) -> None:
        self._read_parent()
        known, kept, first = self.known, self.earlier, self.split.first_task
        if self._has_tasks:
            super().lay_out()
            require(first + len(self.sizes) <= MAX_TASKS, f"a run has at most {MAX_TASKS:,} tasks")
        else:
            self._lay_out_nothing()
        found = find_tests(kept, known, self._transforms["test_transform"])
        self.unmeasured = [task for task in range(first) if task not in found]
        retired, new = self._remove(), self.train
        tests = [
            self._as_today(found[task], retired) if task in found else new.take(new.y[:0]) for task in range(first)
        ]
        self.store = Store(
            Samples.joined([Samples(kept.inputs(like=new.x), kept.y), new]),
            [*map(len, kept.positions), *self.sizes],
            tests + self.store.test,
            tests + self.store.next,
        )
        self.sizes = kept.sizes + self.sizes
        # The old test sets are not in it, so a run resumes whether or not they are still there.
        self.fingerprint = fingerprint([kept.x, kept.y], kept.run_fingerprint + self.fingerprint)
        self.source_fingerprint = fingerprint([], kept.source_fingerprint + self.source_fingerprint)
        self.layout = _joined(known, self.layout, retired)

    def _check_inherited_settings(self) -> None:
        known, kept, given = self.known, self.earlier, describe(self.arguments())
        for name in ("standardize", "mean", "std", "image_size"):
            require(
                given[name] in (None, kept.increments[0]["settings"].get(name)),
                f"an extension cannot change how its run scales samples: unset data.{name}",
            )
        before, now = known.test_transform, given["test_transform"]
        is_same = before == now or (now and migrations.INCOMPARABLE in str(before))
        require(
            is_same and bool(given["lazy"]) == (kept.file_sizes is not None),
            "an extension reads images as its run did: leave data.lazy and data.test_transform as they were",
        )
        if known.encoding:
            inherited = self.parent.arguments("data")
            for name in ("features", "categories"):
                require(
                    given[name] == inherited.get(name),
                    f"an extension reads its run's columns: leave data.{name} as it was",
                )
            require(bool(given["text"]) == known.is_text, "set data.text if, and only if, the extended run had it")
            used = set(known.encoding.get("kinds", ()))
            require(
                used.isdisjoint(given["ignore"] or ()), "data.ignore names a column that the model was trained on"
            )

    def _lay_out_nothing(self) -> None:
        """Sets up an empty stream, for an extension that only removes rows and has no new data."""
        known, kept, reading = self.known, self.earlier, self.reading
        x = ImageFiles([], Decoder(known.shape, reading.test_transform)) if reading.lazy else kept.x[:0]
        self.store = Store(Samples(x, kept.y[:0]), [], [], [])
        self.sizes, self.sample_bytes = [], x.dtype.itemsize * math.prod(known.shape)
        self.fingerprint = self.source_fingerprint = ""
        self.layout = replace(known, outputs=[], classes=[], names=[], task_names=None)
        warning = "This run trained nothing, so results.json has the figures from before the removal."
        self.summary = Summary(warnings=[warning])

    def _remove(self) -> list[int]:
        """Drops what the settings name from the stored memory. Returns all retired outputs, earlier ones too."""
        known, kept, warn = self.known, self.earlier, self.summary.warnings.append
        if retiring := removal.outputs_of(known, "retire_classes", self.retire_classes):
            removal.check_retiring(known, self.layout, retiring)
            warn(
                f"Retired: {listed(self.retire_classes or ())}. Their test samples count in the matrix up to task "
                f"{self.split.first_task - 1} and not after it, which also affects transfer and forgetting. "
                "A task that has no other class gets a null accuracy."
            )
        outputs = retiring | removal.outputs_of(known, "remove_classes", self.remove_classes)
        is_removed = torch.isin(kept.y, torch.tensor(list(outputs)))
        if self.remove:
            is_removed |= removal.find_rows(Path(self.remove).expanduser(), self, known, kept)
        kept.keep(~is_removed)
        if self.remove or outputs:
            warn(
                f"Removed {is_removed.sum():,} of the {len(is_removed):,} stored samples, but not from {self.run}. "
                "The weights do not forget: only training anew does that."
            )
        return sorted(retiring.union(known.retired or ()))

    def _as_today(self, test: Samples, retired: list[int]) -> Samples:
        """Updates an earlier test set: drops the retired classes, and adds the inputs that a table has gained."""
        if retired:
            test = test.take(~torch.isin(test.y, torch.tensor(retired)))
        if self.store.files is not None:  # With one decoder for all, so that they share its workers.
            return replace(test, x=ImageFiles(test.x.pictures, self.store.files.decoder))
        return replace(test, x=grown(test.x, [len(test.x), *self.layout.shape])) if self.layout.encoding else test

    def summary_text(self) -> str:
        return super().summary_text() if self._has_tasks else ""

    def positions(self, task: int) -> Tensor:
        return super().positions(task) if task >= self.split.first_task else self.earlier.positions[task]

    def labels(self, task: int) -> Tensor:
        held = super().labels(task)
        if task >= self.split.first_task:
            return held
        labels = held.new_full((self.sizes[task],), -1)
        labels[self.positions(task)] = held
        return labels

    def warnings(self) -> list[str]:
        """Adds warnings about the metrics that the earlier tasks cannot support."""
        known, warnings = self.known, super().warnings()
        if self.unmeasured:
            warnings.append(
                f"The test data of task {listed(self.unmeasured)} is gone or has changed, "
                "so that accuracy, and every mean over it, is null."
            )
        if any(
            bool(x["settings"].get("validation")) != bool(self.split.validation) for x in self.earlier.increments
        ):
            warnings.append("Some tasks are measured on validation samples and others on test samples.")
        are_all_open = known.is_blurry or self.parent.arguments("model").get("outputs") == "all"
        if are_all_open and self.layout.output_count > known.output_count:
            warnings.append(
                "All outputs are open, but the matrix's earlier rows were measured before the new outputs existed."
            )
        return warnings

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "inherited_tasks": self.split.first_task}

    def _read_parent(self) -> None:
        if not hasattr(self, "known"):
            _, self.parent = read_finished(self.run)
            self.known = self.parent.layout  # type: ignore[assignment]
            self.earlier = self._read_kept()
            self._check_inherited_settings()
            self.follow(self.known, len(self.known.outputs), self.earlier.seen)

    def _read_kept(self) -> StoredMemory:
        """Reads the finished run's `memory.pt`. Without that file, it takes the samples from the run's own data."""
        saved, memory = self.parent, Memory(Everything(), 0)
        memory.load_state_dict(saved.memory)
        if (path := saved.folder / FILE).exists():
            kept = StoredMemory.read(path)
            is_same_buffer = fingerprint(kept.positions) == fingerprint(map(torch.unique, memory.kept))
            require(
                is_same_buffer and saved.fingerprint in (None, kept.run_fingerprint), f"{path} is from another run"
            )
            return kept
        try:
            kind = import_object("data", saved.settings["data"]["class_path"])
            require(isinstance(kind, type) and issubclass(kind, TaskStream), f"{kind!r} is no stream")
            stream = kind(**stream_arguments(saved.arguments("data"), self._transforms["test_transform"]))
            stream.use_encoding(self.known.encoding)
            stream.setup()
            require(saved.fingerprint in (None, stream.fingerprint), "its content has changed")
        except UsageError as error:
            raise UsageError(f"{saved.folder} holds no {FILE}, so its own data is needed: {error}") from error
        return StoredMemory.of(stream, memory.kept)


def _joined(known: Layout, new: Layout, retired: list[int]) -> Layout:
    names = [name for layout in (known, new) for name in layout.task_names or [None] * len(layout.outputs)]
    return replace(
        known,
        task_names=names if any(names) else None,
        outputs=known.outputs + new.outputs,
        classes=known.classes + new.classes,
        names=known.names + new.names,
        heads=known.heads and known.heads + [max(known.heads) + 1 + n for n in range(len(new.outputs))],
        from_benchmark=False,
        shape=new.shape,
        encoding=new.encoding,
        retired=retired or None,
    )
