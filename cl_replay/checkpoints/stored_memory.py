"""What a finished run keeps so that it can be extended: its buffer's samples, and where its test sets were."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay import migrations
from cl_replay.checkpoints import run_state
from cl_replay.common.hashing import short_hash
from cl_replay.data import storage
from cl_replay.data.decoding import Picture
from cl_replay.data.image_files import ImageFiles
from cl_replay.data.sources import known_name
from cl_replay.data.stream import fingerprint
from cl_replay.data.task_stream import TaskStream
from cl_replay.errors import require
from cl_replay.settings.description import describe

FILE = "memory.pt"
INCREMENTS_KEY = "deliveries"
OF_EXTENSION = ("run", "remove", "remove_classes", "retire_classes")
FORMAT = 3


@dataclass
class StoredMemory:
    run_fingerprint: str
    source_fingerprint: str
    sizes: list[int]
    """Of the tasks' whole training sets."""
    positions: list[Tensor]
    """Of each task's kept samples, in rising order."""
    x: Tensor
    y: Tensor
    increments: list[dict[str, Any]]
    """For each source: its data `settings`, the name of its `test_split`, and a checksum of each task's `tests`."""
    trained: Tensor
    tested: Tensor
    """A hash of each sample that was ever in a training set, and in a test set."""
    file_sizes: list[int] | None
    """Of lazy images. Then `x` holds the bytes of their files, one after another."""
    ids: Tensor
    trained_ids: Tensor
    """A hash of each kept sample's id, 0 where it has none, and of each id that was ever in a training set."""

    @classmethod
    def of(cls, stream: TaskStream, kept: list[Tensor]) -> "StoredMemory":
        earlier = getattr(stream, "earlier", None)
        if earlier and stream.first_task == len(stream.sizes):
            return replace(earlier, run_fingerprint=stream.fingerprint)
        positions = [each.unique() for each in kept]
        is_kept = torch.cat([torch.isin(stream.positions(task), each) for task, each in enumerate(positions)])
        rows = is_kept.nonzero().flatten()
        if stream.lazy_images is None:
            x, file_sizes = stream.train.x[rows].cpu(), None
        else:
            files = [picture.read() for picture in stream.lazy_images.select_rows(rows).pictures]
            x, file_sizes = _as_tensor(files, np.uint8), list(map(len, files))
        ids = id_hashes(stream.ids) if stream.ids else torch.zeros(sum(stream.sizes[stream.first_task :])).long()
        increments, trained_ids = [_increment_of(stream)], ids
        trained, tested = hashes(stream.train.x), hashes(*(test.x for test in stream.test))
        if earlier:
            increments = earlier.increments + increments
            trained, tested = torch.cat([earlier.trained, trained]), torch.cat([earlier.tested, tested])
            ids, trained_ids = torch.cat([earlier.ids, ids]), torch.cat([earlier.trained_ids, ids])
        return cls(
            run_fingerprint=stream.fingerprint,
            source_fingerprint=stream.facts()["source_fingerprint"],
            sizes=stream.sizes,
            positions=positions,
            x=x,
            y=stream.train.y[rows].cpu(),
            increments=increments,
            trained=trained.unique(),
            tested=tested.unique(),
            file_sizes=file_sizes,
            ids=ids[rows],
            trained_ids=trained_ids.unique(),
        )

    def keep(self, stays: Tensor) -> None:
        """Drops the other samples."""
        by_task = zip(self.positions, stays.split(list(map(len, self.positions))), strict=True)
        self.positions = [positions[chosen] for positions, chosen in by_task]
        self.y, self.ids = self.y[stays], self.ids[stays]
        if self.file_sizes:
            sizes = torch.tensor(self.file_sizes)
            stays, self.file_sizes = stays.repeat_interleave(sizes), sizes[stays].tolist()
        self.x = self.x[stays]

    def inputs(self, like: Any) -> Any:
        """The kept samples. Lazy images get the decoder of `like`."""
        if self.file_sizes is None:
            return self.x
        files = self.x.split(self.file_sizes) if self.file_sizes else ()
        return ImageFiles([Picture.kept(file.numpy().tobytes()) for file in files], like.decoder)

    def write(self, path: Path) -> None:
        content = {"format": FORMAT, **vars(self)}
        content[INCREMENTS_KEY] = content.pop("increments")
        run_state.save_file(content, path)

    @classmethod
    def read(cls, path: Path) -> "StoredMemory":
        content = run_state.load_file(path)
        require(content.pop("format") <= FORMAT, f"{path} is from a later cl_replay")
        content["increments"] = content.pop(INCREMENTS_KEY)
        return cls(**migrations.stored_memory(content))


def count_trained(saved: run_state.RunState, x: Tensor) -> int:
    """How many of these samples the run has trained on, as far as the file beside its checkpoint tells."""
    path = saved.folder / FILE
    if path.exists() and (kept := StoredMemory.read(path)).run_fingerprint == saved.fingerprint:
        return int(torch.isin(hashes(x), kept.trained).sum())
    return 0


def id_hashes(ids: list[str]) -> Tensor:
    return _as_tensor(short_hash(each.casefold().encode()) for each in ids)


def hashes(*parts: Any) -> Tensor:
    """One for each sample."""
    return _as_tensor(map(short_hash, sample_bytes(parts)))


def sample_bytes(parts: Iterable[Any]) -> Iterator[bytes]:
    """For each sample of each part, bytes that are equal where the samples are."""
    for part in parts:
        for chunk in storage.chunks(storage.identities(part)):
            yield from (row.tobytes() for row in chunk.cpu().numpy())


def _as_tensor(pieces: Iterable[bytes], dtype: type = np.int64) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray().join(pieces), dtype))


def _increment_of(stream: TaskStream) -> dict[str, Any]:
    settings = {name: value for name, value in describe(stream.arguments()).items() if name not in OF_EXTENSION}
    source = settings.get("source")
    if isinstance(source, str) and not known_name(source) and (path := Path(source).expanduser()).exists():
        settings["source"] = str(path.absolute())
    return {
        "settings": settings,
        "test_split": stream.summary.splits["test"]["name"],
        "tests": list(map(fingerprint, stream.test[stream.first_task :])),
    }
