"""The file `memory.pt`, which lets a finished run be extended without its training data."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay import migrations
from cl_replay.checkpoints import run_state
from cl_replay.data.decoding import Picture
from cl_replay.data.image_files import ImageFiles
from cl_replay.data.readers.named import known_name
from cl_replay.data.seen import Seen, sample_hashes
from cl_replay.data.stream import fingerprint
from cl_replay.data.task_stream import TaskStream
from cl_replay.errors import require
from cl_replay.replay.initial_weights import grown
from cl_replay.settings.description import describe, from_settings

FILE = "memory.pt"
OF_EXTENSION = ("run", "remove", "remove_classes", "retire_classes")
"""The settings that `ExtendedStream` adds to those of `TaskStream`."""
FORMAT = 4


@dataclass
class StoredMemory:
    """The samples in a finished run's buffer, and what is needed to find its test sets again."""

    run_fingerprint: str
    source_fingerprint: str
    sizes: list[int]
    """The size of each task's whole training set."""
    positions: list[Tensor]
    """For each task, the positions of the kept samples in its training set, in rising order."""
    x: Tensor
    y: Tensor
    increments: list[dict[str, Any]]
    """An entry for the first run and for each extension that brought data.

    Each holds the data `settings`, the name of the `test_split`, and under `tests` a checksum of each task's test
    set.
    """
    seen: Seen
    file_sizes: list[int] | None
    """With lazy images, the size of each kept file. `x` then holds the files' bytes, one after another."""
    ids: Tensor
    """A hash of each kept sample's id, or 0 where it has none."""

    @classmethod
    def of(cls, stream: TaskStream, kept: list[Tensor]) -> "StoredMemory":
        """Collects a stream's buffered samples. `kept` lists their positions for each task."""
        earlier, first = getattr(stream, "earlier", None), stream.split.first_task
        if earlier and first == len(stream.sizes):
            return replace(earlier, run_fingerprint=stream.fingerprint)
        positions = [each.unique() for each in kept]
        is_kept = torch.cat([torch.isin(stream.positions(task), each) for task, each in enumerate(positions)])
        rows, train, tests = is_kept.nonzero().flatten(), stream.train, stream.test[first:]
        if stream.store.files is None:
            x, file_sizes = train.x[rows].cpu(), None
        else:
            files = [picture.read() for picture in stream.store.files.select_rows(rows).pictures]
            x, file_sizes = torch.tensor(np.frombuffer(b"".join(files), np.uint8)), list(map(len, files))
        ids, encoding = stream.seen.id_hashes(train.ids), stream.layout.encoding
        if earlier:
            ids[: len(earlier.ids)] = earlier.ids
        return cls(
            run_fingerprint=stream.fingerprint,
            source_fingerprint=stream.source_fingerprint,
            sizes=stream.sizes,
            positions=positions,
            x=x,
            y=train.y[rows].cpu(),
            increments=[*(earlier.increments if earlier else ()), _increment_of(stream)],
            seen=stream.seen.plus(
                trained=sample_hashes([train.x], encoding),
                tested=sample_hashes([test.x for test in tests], encoding),
                trained_ids=ids,
                tested_ids=stream.seen.id_hashes(np.concatenate([test.ids for test in tests])),
            ),
            file_sizes=file_sizes,
            ids=ids[rows],
        )

    def keep(self, stays: Tensor) -> None:
        """Drops the samples for which the mask `stays` is false."""
        by_task = zip(self.positions, stays.split(list(map(len, self.positions))), strict=True)
        self.positions = [positions[chosen] for positions, chosen in by_task]
        self.y, self.ids = self.y[stays], self.ids[stays]
        if self.file_sizes:
            sizes = torch.tensor(self.file_sizes)
            stays, self.file_sizes = stays.repeat_interleave(sizes), sizes[stays].tolist()
        self.x = self.x[stays]

    def inputs(self, like: Any) -> Any:
        """Returns the kept samples in the form of `like`, which holds an extension's new samples.

        Lazy images get the decoder of `like`. A table's rows get zeros for the inputs that were added since.
        """
        if self.file_sizes is None:
            return grown(self.x, [len(self.x), *like.shape[1:]])
        files = self.x.split(self.file_sizes) if self.file_sizes else ()
        return ImageFiles([Picture.kept(file.numpy().tobytes()) for file in files], like.decoder)

    def write(self, path: Path) -> None:
        run_state.save_file({"format": FORMAT, **vars(self), "seen": vars(self.seen)}, path)

    @classmethod
    def read(cls, path: Path) -> "StoredMemory":
        content = run_state.load_file(path)
        require(content["format"] <= FORMAT, f"{path} is from a later cl_replay")
        content = migrations.stored_memory(content)
        return from_settings(cls, content | {"seen": Seen(**content["seen"])})


def is_trained(saved: run_state.RunState, x: Any) -> Tensor:
    """Returns whether the run has trained on each of the samples `x`.

    The answer comes from the `memory.pt` beside the checkpoint. Without that file, it is false for every sample.
    """
    path, seen = saved.folder / FILE, Seen()
    if path.exists() and (kept := StoredMemory.read(path)).run_fingerprint == saved.fingerprint:
        seen = kept.seen
    hashes = sample_hashes([x], getattr(saved.layout, "encoding", None))
    return torch.isin(hashes, seen.trained) & ~torch.isin(hashes, seen.tested)


def _increment_of(stream: TaskStream) -> dict[str, Any]:
    settings = {name: value for name, value in describe(stream.arguments()).items() if name not in OF_EXTENSION}
    source = settings.get("source")
    if isinstance(source, str) and not known_name(source) and (path := Path(source).expanduser()).exists():
        settings["source"] = str(path.absolute())
    return {
        "settings": settings,
        "test_split": stream.summary.splits["test"]["name"],
        "tests": list(map(fingerprint, stream.test[stream.split.first_task :])),
    }
