"""Dropping rows and classes from a run's stored memory."""

import sys
from collections.abc import Iterator, Sequence
from itertools import chain, compress
from pathlib import Path

import torch
from more_itertools import first
from torch import Tensor

from cl_replay.checkpoints.stored_memory import StoredMemory, hashes, id_hashes
from cl_replay.common.files import printable
from cl_replay.data.inputs import read_inputs
from cl_replay.data.layout import Layout
from cl_replay.data.readers.reading import listed
from cl_replay.data.tables.settings import TableSettings
from cl_replay.data.task_stream import TaskStream
from cl_replay.errors import require


def named_outputs(layout: Layout) -> Iterator[tuple[str, int]]:
    """Each class of each task, with its output."""
    return zip(chain(*layout.names), chain(*layout.outputs), strict=True)


def outputs_of(known: Layout, setting: str, classes: Sequence[int | str] | None) -> set[int]:
    """Of the classes that a setting names."""
    names, wanted = set(chain(*known.names)), set(map(str, classes or ()))
    require(
        wanted <= names,
        f"data.{setting}: the run has no class {listed(wanted - names)}, but {listed(sorted(names))}",
    )
    outputs = {output for name, output in named_outputs(known) if name in wanted}
    others = {name for name, output in named_outputs(known) if output in outputs} - wanted
    require(not others, f"data.{setting}: {listed(sorted(others))} has the same output, so name it too")
    return outputs


def check_retiring(known: Layout, new: Layout, retiring: set[int]) -> None:
    new_outputs = set(chain(*new.outputs))
    require(not retiring & new_outputs, "data.retire_classes: the new data has such samples: drop them")
    for head in known.outputs if known.scenario == "task" else [new_outputs.union(*known.outputs)]:
        left = set(head).difference(retiring, known.retired or ())
        require(len(left) > 1, "data.retire_classes would leave a head with fewer than two classes")


def find_rows(path: Path, stream: TaskStream, known: Layout, kept: StoredMemory, test_ids: list[str]) -> Tensor:
    """Which kept samples the file names: by their ids if the run has some, and otherwise by their content.

    `kept` forgets that the named rows were ever trained on. `stream` has the new data, and gets any warnings.
    """
    if stream.id and TableSettings().is_table(path):
        from cl_replay.data.tables.table import Table

        require(
            kept.ids.all(), "data.remove: some stored rows have no id. Set data.id to null, and give whole rows"
        )
        names = Table.read(path, TableSettings.of(vars(stream))).words(stream.id, "id").to_list()
        named, arriving, tested = map(id_hashes, (names, stream.ids or [], test_ids))
        held, trained = kept.ids, kept.trained_ids
        kept.trained_ids = trained[~torch.isin(trained, named)]
    else:
        found = read_inputs(known, vars(stream), path)
        names = first(found.names.values(), list(range(len(found.x))))
        named, arriving, held = map(hashes, (found.x, stream.train.x, kept.inputs(like=stream.train.x)))
        trained, tested = kept.trained, kept.tested
        kept.trained = trained[~torch.isin(trained, named)]
    require(not torch.isin(arriving, named).any(), f"the new data has rows that {path.name} removes: drop them")
    warn = stream.summary.warnings.append
    if count := torch.isin(named, tested).sum():
        warn(f"Of the rows to remove, {count:,} are test rows. Those are read from your files, not stored.")
    if unknown := list(compress(names, ~torch.isin(named, torch.cat([trained, tested])))):
        print(printable(f"Not found: {listed(unknown)}"), file=sys.stderr)  # A warning would store these ids.
        warn(
            f"Of the rows to remove, {len(unknown):,} of {len(named):,} are none of this run's rows. "
            "If they should be, they are written differently, and were not removed."
        )
    return torch.isin(held, named)
