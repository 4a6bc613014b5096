"""What a finished run keeps so that it can be extended: its buffer's samples, and where its test sets were."""

import itertools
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
        rows = is_kept.nonzero().flatten().to(stream.task_ids.device)
        settings = {
            name: value for name, value in describe(stream)["init_args"].items() if name not in OF_EXTENSION
        }
        source = settings.get("source")
        if isinstance(source, str) and not known_name(source) and Path(source).expanduser().exists():
            settings["source"] = str(Path(source).expanduser().absolute())
        increment = {
            "settings": settings,
            "test_split": stream.summary.splits["test"]["name"],
            "tests": [fingerprint(test) for test in stream.test[stream.first_task :]],
        }
        y, file_sizes = stream.train.y[rows].cpu(), None
        if stream.lazy_images is None:
            x = stream.train.x[rows].cpu()
        else:
            content, file_sizes = bytearray(), []
            for picture in stream.lazy_images.select_rows(rows).pictures:
                content += (own := picture.read())
                file_sizes.append(len(own))
            x = torch.from_numpy(np.frombuffer(content, np.uint8))
        increments = [increment]
        ids = trained_ids = (
            id_hashes(stream.ids) if stream.ids else torch.zeros(sum(stream.sizes[stream.first_task :])).long()
        )
        trained, tested = hashes([stream.train.x]), hashes([test.x for test in stream.test])
        if earlier:
            increments = [*earlier.increments, *increments]
            trained, tested = torch.cat([earlier.trained, trained]), torch.cat([earlier.tested, tested])
            ids, trained_ids = torch.cat([earlier.ids, ids]), torch.cat([earlier.trained_ids, ids])
        fingerprints = stream.fingerprint, stream.facts()["source_fingerprint"]
        seen = trained.unique(), tested.unique()
        return cls(
            *fingerprints,
            stream.sizes,
            positions,
            x,
            y,
            increments,
            *seen,
            file_sizes,
            ids[rows.cpu()],
            trained_ids.unique(),
        )

    def without(self, is_removed: Tensor) -> "StoredMemory":
        stays, sizes = ~is_removed, self.file_sizes
        x = (
            self.x[stays]
            if sizes is None
            else self.x[stays.repeat_interleave(torch.tensor(sizes, dtype=torch.long))]
        )
        return replace(
            self,
            positions=self.positions_of(stays),
            x=x,
            y=self.y[stays],
            ids=self.ids[stays],
            file_sizes=sizes and list(itertools.compress(sizes, stays.tolist())),
        )

    def positions_of(self, is_chosen: Tensor) -> list[Tensor]:
        by_task = is_chosen.split([len(own) for own in self.positions])
        return [own[chosen] for own, chosen in zip(self.positions, by_task, strict=True)]

    def pictures(self) -> list[Picture]:
        return (
            [Picture.kept(own.numpy().tobytes()) for own in self.x.split(self.file_sizes)]
            if self.file_sizes
            else []
        )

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


def count_trained(folder: Path, fingerprint: str | None, x: Tensor) -> int:
    """How many of these samples the run in `folder` has trained on, as far as its file tells."""
    kept = StoredMemory.read(folder / FILE) if (folder / FILE).exists() else None
    is_own = kept and kept.run_fingerprint == fingerprint
    return int(torch.isin(hashes([x]), kept.trained).sum()) if kept and is_own else 0


def id_hashes(ids: list[str]) -> Tensor:
    digests = b"".join(short_hash(each.casefold().encode()) for each in ids)
    return torch.from_numpy(np.frombuffer(digests, np.int64).copy())


def hashes(parts: list[Tensor]) -> Tensor:
    digests = bytearray()
    for chunk in (chunk for part in parts for chunk in storage.chunks(storage.identities(part))):
        digests += b"".join(short_hash(row.tobytes()) for row in chunk.cpu().numpy())
    return torch.from_numpy(np.frombuffer(digests, np.int64).copy())
