"""A finished run's tasks, of which only the kept samples are at hand, and then new ones."""

import inspect
import json
import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from cl_replay import migrations
from cl_replay.checkpoints import stored_memory
from cl_replay.checkpoints.run_state import RunState
from cl_replay.common.files import printable
from cl_replay.common.limits import MAX_TASKS
from cl_replay.data.decoding import Decoder
from cl_replay.data.image_files import ImageFiles
from cl_replay.data.layout import Layout
from cl_replay.data.readers.reading import listed
from cl_replay.data.setting_types import PathSetting, SourceSetting
from cl_replay.data.stream import fingerprint
from cl_replay.data.summary import Summary
from cl_replay.data.task_stream import TaskStream
from cl_replay.data.tasks import Samples
from cl_replay.errors import UsageError, require
from cl_replay.extension.old_tests import find_tests, stream_arguments
from cl_replay.extension.removal import ONCE, Removal
from cl_replay.replay.buffers import Everything, Memory
from cl_replay.settings.description import describe, import_object
from cl_replay.settings.groups import INHERITED_DATA


def read_finished(run: str | os.PathLike) -> tuple[Path, RunState]:
    """The folder and the state of a run, which is given by its folder or its checkpoint."""
    path = Path(run).expanduser().absolute()
    require(path.exists(), f"there is no run at {path}")
    path = path / "last.ckpt" if path.is_dir() else path
    saved = RunState.read(path)
    require(saved.layout, f"{path.parent} is not a classifier's run, so it cannot be extended")
    require(
        saved.layout and saved.cursor.task == len(saved.layout.outputs),
        f"{path.parent} is unfinished: finish it first, by resuming its last.ckpt",
    )
    return path.parent, saved


def inherited_settings(parent: RunState) -> dict[str, Any]:
    return {name: value for name, value in parent.arguments("data").items() if name in INHERITED_DATA}


class ExtendedStream(TaskStream):
    """What `cl-replay fit --extend` trains on. It takes the settings of `TaskStream` too, for the new data.

    Args:
        run: The finished run's folder.
        source: The new data, by default one task. It may be left out to remove alone.
        remove: Rows to drop from the stored memory: a table with their `data.id`, or the samples themselves.
        remove_classes: Classes whose samples to drop from the stored memory.
        retire_classes: Classes to drop from the stored memory, and never to predict again.
    """

    removed: list[Tensor]
    """For each earlier task, the positions that have left the memory."""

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
        super().__init__(
            source if source is not None else "digits" if self._has_tasks else os.fspath(run), **settings
        )
        self.run, self.remove = os.fspath(run), remove and os.fspath(remove)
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

    def _lay_out(self) -> None:
        self._read_parent()
        kept = self._read_kept()
        for name in ("standardize", "mean", "std"):
            require(
                describe(getattr(self, name)) in (None, kept.increments[0]["settings"].get(name)),
                f"an extension keeps its run's standardisation: unset data.{name}",
            )
        before, now = self.known.test_transform, self.arguments()["test_transform"]
        is_same = before == now or (now and migrations.INCOMPARABLE in str(before))
        require(
            is_same and bool(self.lazy) == (kept.file_sizes is not None),
            "an extension reads images as its run did: leave data.lazy and data.test_transform as they were",
        )
        inherited = inherited_settings(self.parent)
        for name in ("text", "features", "categories") if self.known.encoding else ():
            is_same = describe(getattr(self, name)) == inherited.get(name)
            require(
                is_same or (name == "text" and self.text),
                f"an extension reads its run's columns: leave data.{name} as it was",
            )
        used = [plain for kind in ("numbers", "categories") for plain in (self.known.encoding or {}).get(kind, ())]
        require(set(used).isdisjoint(self.ignore or ()), "data.ignore names a column that the model was trained on")
        if self._has_tasks:
            super()._lay_out()
            require(self.first_task + len(self.sizes) <= MAX_TASKS, f"a run has at most {MAX_TASKS:,} tasks")
            self._warn_of_leaks(kept)
        else:
            self._lay_out_nothing(kept)
        self._inherit_warnings()
        tests = find_tests(kept.increments, self.known, self.test_transform)
        self.unmeasured = [task for task, test in enumerate(tests) if test is None]
        removal = Removal(self, self.known, kept, [test for test in tests if test])
        kept, self.removed, retired = removal.kept, removal.positions, removal.retired
        nothing = self.train.take(torch.arange(0)), None
        old = [removal.without_retired(test) if test else nothing for test in tests]
        self.test, self.test_ids = [own for own, _ in old] + self.test, [ids for _, ids in old] + self.test_ids
        x: Any = kept.x
        if self.lazy_images is not None:
            decoder = self.lazy_images.decoder  # One for all, so that they share its workers.
            x = ImageFiles(kept.pictures(), decoder)
            self.test = [Samples(ImageFiles(getattr(own, "pictures", []), decoder), y) for own, y in self.test]
        self._hold(Samples.joined([Samples(x, kept.y), self.train]), [*map(len, kept.positions), *self.sizes])
        self.sizes, self.earlier = [*kept.sizes, *self.sizes], kept
        # The old test sets are not in it, so a run resumes whether or not they are still there.
        self.fingerprint = fingerprint([kept.x, kept.y], kept.run_fingerprint + self.fingerprint)
        self._source_fingerprint = fingerprint([], kept.source_fingerprint + self._source_fingerprint)
        self.layout = replace(self._joined_layout(), retired=retired or None)
        first = (
            f"The new tasks count from {self.first_task}, and the earlier ones" if self._has_tasks else "The tasks"
        )
        self.summary.notes.append(f"{first} have {len(kept.y):,} kept samples.")

    def _lay_out_nothing(self, kept: stored_memory.StoredMemory) -> None:
        """In place of new data."""
        x = (
            kept.x[:0]
            if kept.file_sizes is None
            else ImageFiles([], Decoder(self.known.shape, self._test_transform))
        )
        self._hold(Samples(x, kept.y[:0]), [0])
        self.sizes, self.test, self.fingerprint, self.sample_bytes = (
            [],
            [],
            "",
            x.element_size() * math.prod(self.known.shape),
        )
        self.layout = replace(self.known, outputs=[], classes=[], names=[], task_names=None)
        self.test_ids = []
        self.summary = Summary({}, 0, [], self.known.axes, [], [])
        self.summary.warnings.append(
            "Nothing was trained or measured, so these figures are from before the removal: see cl-replay test."
        )

    def summary_text(self) -> str:
        return super().summary_text() if self._has_tasks else "\n".join(map(printable, self.summary.notes))

    def positions(self, task: int) -> Tensor:
        return super().positions(task) if task >= self.first_task else self.earlier.positions[task]

    def labels(self, task: int) -> Tensor:
        own = super().labels(task)
        if task >= self.first_task:
            return own
        return own.new_full((self.sizes[task],), -1).index_copy(0, self.earlier.positions[task].to(own.device), own)

    def warnings(self) -> list[str]:
        """Also of all that a metric is made of, and that the earlier tasks cannot give."""
        known, warnings = self.known, super().warnings()
        model, during = self.parent.arguments("model"), self.parent.history.during
        if self.unmeasured:
            warnings.append(
                f"The test data of task {listed(self.unmeasured)} is gone or has changed, "
                "so that accuracy, and every mean over it, is null."
            )
        if known.scenario == "domain":
            warnings.append("FWT is null, since the untrained network was never measured on the new tasks.")
        if model.get("evaluate_every") and not all(len(test.y) for test in self.test):
            warnings.append("Anytime ACC and the stability gap are null, since they need every task's test data.")
        elif model.get("evaluate_every") and (not during or during[0]["task"]):
            first = during[0]["task"] if during else self.first_task
            warnings.append(f"Anytime ACC and the stability gap leave out the tasks before task {first}.")
        if any(bool(own["settings"].get("validation")) != bool(self.validation) for own in self.earlier.increments):
            warnings.append("Some tasks are measured on validation samples and others on test samples.")
        has_grown = self.layout.output_count > known.output_count
        if has_grown and (known.is_blurry or model.get("outputs") == "all"):
            warnings.append("All outputs are open, but the earlier rows were measured before the new ones existed.")
        if known.is_blurry:
            warnings.append("The earlier tasks are blurry, and the new ones are not.")
        return warnings

    def _inherit_warnings(self) -> None:
        """Those of the earlier tasks' data, such as of a class without test samples, still hold."""
        with suppress(OSError, ValueError, KeyError):
            earlier = json.loads((self._folder / "results.json").read_bytes())["data_summary"]["warnings"]
            earlier = [warning for warning in earlier if not warning.startswith(ONCE)]
            self.summary.warnings += [
                x if x.startswith("Before task") else f"Before task {self.first_task}: {x}" for x in earlier
            ]

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "inherited_tasks": self.first_task}

    def _warn_of_leaks(self, kept: stored_memory.StoredMemory) -> None:
        for parts, before, message in (
            ([self.train.x], kept.tested, "new training samples are test samples of earlier tasks"),
            ([test.x for test in self.test], kept.trained, "new test samples were trained on in earlier tasks"),
        ):
            if count := int(torch.isin(stored_memory.hashes(parts), before).sum()):
                self.summary.warnings.append(f"{count:,} {message}, which makes the accuracy too high.")

    def _read_parent(self) -> None:
        if not hasattr(self, "known"):
            is_there = Path(self.run).expanduser().exists()
            require(is_there, f"this run extends {self.run}, which is gone: set data.run, or give rows as --input")
            self._folder, self.parent = read_finished(self.run)
            self.known = cast(Layout, self.parent.layout)
            self.follow(self.known, len(self.known.outputs))

    def _read_kept(self) -> stored_memory.StoredMemory:
        saved, path = self.parent, self._folder / stored_memory.FILE
        if path.exists():
            kept = stored_memory.StoredMemory.read(path)
            require(saved.fingerprint in (None, kept.run_fingerprint), f"{path} is from another run")
            return kept
        try:
            data = saved.settings["data"]
            kind = import_object("data", data["class_path"])
            require(isinstance(kind, type) and issubclass(kind, TaskStream), f"{data['class_path']} is no stream")
            stream = kind(**stream_arguments(data["init_args"], self.test_transform))
            stream.encoding = self.known.encoding
            stream.setup()
            require(saved.fingerprint in (None, stream.fingerprint), "its content has changed")
        except UsageError as error:
            raise UsageError(
                f"{self._folder} holds no {stored_memory.FILE}, so its own data is needed: {error}"
            ) from error
        memory = Memory(Everything(), 0)
        memory.load_state_dict(saved.memory)
        return stored_memory.StoredMemory.of(stream, memory.kept)

    def _joined_layout(self) -> Layout:
        known, new = self.known, self.layout
        heads = known.heads and [*known.heads, *(max(known.heads) + 1 + n for n in range(len(new.outputs)))]
        names = [name for own in (known, new) for name in own.task_names or [None] * len(own.outputs)]
        return replace(
            known,
            task_names=names if any(names) else None,
            outputs=known.outputs + new.outputs,
            classes=known.classes + new.classes,
            names=known.names + new.names,
            heads=heads,
            from_benchmark=False,
        )
