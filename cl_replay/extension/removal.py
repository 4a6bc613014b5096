"""Dropping rows and classes from a run's stored memory."""

import sys
from collections.abc import Sequence
from itertools import chain, compress
from pathlib import Path

import torch
from more_itertools import first
from torch import Tensor

from cl_replay.checkpoints.stored_memory import StoredMemory
from cl_replay.common.files import printable
from cl_replay.data.inputs import read_inputs
from cl_replay.data.layout import Layout
from cl_replay.data.seen import sample_hashes
from cl_replay.data.summary import Summary
from cl_replay.data.tables.finding import is_table
from cl_replay.data.task_stream import TaskStream
from cl_replay.errors import listed, require


def outputs_of(known: Layout, setting: str, classes: Sequence[int | str] | None) -> set[int]:
    """Returns the network's outputs for the `classes` that the user gave in this `setting`."""
    names, wanted = set(chain(*known.names)), set(map(str, classes or ()))
    require(
        wanted <= names,
        f"data.{setting}: the run has no class {listed(wanted - names)}, but {listed(sorted(names))}",
    )
    outputs = {output for name, output in known.named_outputs if name in wanted}
    others = {name for name, output in known.named_outputs if output in outputs} - wanted
    require(not others, f"data.{setting}: {listed(sorted(others))} has the same output, so name it too")
    return outputs


def check_retiring(known: Layout, new: Layout, retiring: set[int]) -> None:
    """Refuses to retire a class that the new data has, or so many that a head has fewer than two left."""
    new_outputs = set(chain(*new.outputs))
    require(not retiring & new_outputs, "data.retire_classes: the new data has such samples: drop them")
    for head in known.outputs if known.scenario == "task" else [new_outputs.union(*known.outputs)]:
        left = set(head).difference(retiring, known.retired or ())
        require(len(left) > 1, "data.retire_classes would leave a head with fewer than two classes")


def find_rows(path: Path, stream: TaskStream, known: Layout, kept: StoredMemory) -> Tensor:
    """Returns a mask of the kept samples that the file names, by id if the run has ids and otherwise by content.

    It also removes the named rows from `kept.seen`, so that no hash of them stays among the trained rows. `stream`
    holds the extension's new data, and receives any warnings.
    """
    seen = kept.seen
    if stream.reading.id and is_table(path, has_label=True):
        names = _ids_in(path, stream, kept)
        named, arriving, held = seen.id_hashes(names), seen.id_hashes(stream.train.ids), kept.ids
        trained, tested = seen.trained_ids, seen.tested_ids
        seen.trained_ids = trained[~torch.isin(trained, named)]
    else:
        found = read_inputs(known, stream.arguments(), path)
        names = first(found.shown.values())
        parts = found.x, stream.train.x, kept.inputs(like=stream.train.x)
        named, arriving, held = (sample_hashes([part], known.encoding) for part in parts)
        trained, tested = seen.trained, seen.tested
        seen.trained = trained[~torch.isin(trained, named)]
    require(not torch.isin(arriving, named).any(), f"the new data has rows that {path.name} removes: drop them")
    is_tested, warn = torch.isin(named, tested), stream.summary.warnings.append
    if count := is_tested.sum():
        warn(f"Of the rows to remove, {count:,} are test rows. Those are read from your files, not stored.")
    if unknown := list(compress(names, ~(is_tested | torch.isin(named, trained)))):
        print(printable(f"Not found: {listed(unknown)}"), file=sys.stderr)  # A warning would store these ids.
        warn(
            f"Of the rows to remove, {len(unknown):,} of {len(named):,} are none of this run's rows. "
            "If you expected a match, check how they are written: nothing was removed for them."
        )
    return torch.isin(held, named)


def _ids_in(path: Path, stream: TaskStream, kept: StoredMemory) -> list[str]:
    """Returns the ids in a table. Blank ones are dropped, or they would match every row that has no id."""
    from cl_replay.data.tables.files import read_table  # Here, since Polars is slow to import.

    has_ids = all(increment["settings"].get("id") for increment in kept.increments)
    require(has_ids, "data.remove: some stored rows have no id. Set data.id to null, and give whole rows")
    return list(filter(None, read_table(path, stream.reading, Summary()).words(str(stream.reading.id))))
