"""Dropping rows and classes from a run's stored memory."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cl_replay.checkpoints.stored_memory import StoredMemory, hashes, id_hashes
from cl_replay.common.files import printable
from cl_replay.data.image_files import ImageFiles
from cl_replay.data.inputs import read_inputs
from cl_replay.data.layout import Layout
from cl_replay.data.readers.reading import listed
from cl_replay.data.tables.settings import TableSettings
from cl_replay.data.task_stream import TaskStream
from cl_replay.errors import require
from cl_replay.extension.old_tests import TestSet

ONCE = ("Removed ", "Of the rows to remove", "Nothing was trained")
"""The beginnings of the warnings that a later extension does not repeat."""


class Removal:
    """What an extension's `remove`, `remove_classes` and `retire_classes` come to."""

    def __init__(self, stream: TaskStream, known: Layout, kept: StoredMemory, tests: list[TestSet]) -> None:
        """`stream` has the new data and those settings. `known` is the layout of the run that it extends."""
        self.stream, self.known, self.kept, self.tests = stream, known, kept, tests
        self.warnings, asked = stream.summary.warnings, stream.arguments()
        remove, names = asked["remove"], asked["retire_classes"] or ()
        retiring = self._outputs("retire_classes", names)
        self.retired = sorted({*(self.known.retired or ()), *retiring})
        self._check_retired(retiring, names)
        outputs = [*retiring, *self._outputs("remove_classes", asked["remove_classes"] or ())]
        is_removed = torch.isin(kept.y, torch.tensor(outputs, dtype=torch.long))
        if remove:
            is_removed |= self._named_rows(Path(remove).expanduser())
        self.positions = kept.positions_of(is_removed)
        self.kept = self.kept.without(is_removed)
        if remove or outputs:
            count, stored = int(is_removed.sum()), len(kept.y)
            done = (
                f"Removed {count:,} of the {stored:,} stored samples."
                if stored
                else "Removed nothing, since the run stores no samples."
            )
            parent = f" {asked['run']} still holds them." * bool(count)
            self.warnings.append(f"{done}{parent} The weights do not forget: only training anew does that.")

    def without_retired(self, test: TestSet) -> TestSet:
        samples, ids = test
        stays = ~torch.isin(samples.y, torch.tensor(self.retired, dtype=torch.long))
        return (samples.take(stays), ids and list(compress(ids, stays.tolist()))) if self.retired else test

    def _outputs(self, setting: str, classes: Sequence[int | str]) -> list[int]:
        known = self.known
        pairs = set(zip(chain(*known.names), chain(*known.outputs), strict=True))
        names, wanted = {name for name, _ in pairs}, set(map(str, classes))
        require(
            wanted <= names,
            f"data.{setting}: the run has no class {listed(wanted - names)}, but {listed(sorted(names))}",
        )
        outputs = {output for name, output in pairs if name in wanted}
        others = sorted(name for name, output in pairs if output in outputs and name not in wanted)
        require(not others, f"data.{setting}: {listed(others)} has the same output, so name it too")
        return sorted(outputs)

    def _check_retired(self, retiring: list[int], names: Sequence[int | str]) -> None:
        known, new = self.known, self.stream.layout.outputs
        if not retiring:
            return
        require(
            set(retiring).isdisjoint(chain(*new)), "data.retire_classes: the new data has such samples: drop them"
        )
        heads = known.outputs if known.scenario == "task" else [list(chain(*known.outputs, *new))]
        fewest = min(len(set(own) - set(self.retired)) for own in heads)
        require(fewest > 1, "data.retire_classes would leave a head with fewer than two classes")
        self.warnings.append(
            f"Retired: {listed(names)}. Such samples count in the matrix up to task "
            f"{len(known.outputs) - 1} and not after it, which transfer and forgetting include. "
            "A task with no other class is null."
        )

    def _named_rows(self, path: Path) -> Tensor:
        """By their ids if the run has some, and otherwise by their content."""
        stream, kept = self.stream, self.kept
        new = stream.train.x
        if stream.id and TableSettings().is_table(path):
            from cl_replay.data.tables.table import Table

            require(
                kept.ids.all(), "data.remove: some stored rows have no id. Set data.id to null, and give whole rows"
            )
            names = Table.read(path, TableSettings.of(vars(stream))).words(stream.id, "id").to_list()
            named, held, arriving = id_hashes(names), kept.ids, id_hashes(stream.ids or [])
            tested = id_hashes([each for _, ids in self.tests for each in ids or ()])
            seen, self.kept = kept.trained_ids, replace(kept, trained_ids=_others(kept.trained_ids, named))
        else:
            found = read_inputs(self.known, vars(stream), path)
            names = next(iter(found.names.values()), list(range(len(found.x))))
            x: Any = ImageFiles(kept.pictures(), new.decoder) if isinstance(new, ImageFiles) else kept.x
            named, held, arriving, tested = hashes([found.x]), hashes([x]), hashes([new]), kept.tested
            seen, self.kept = kept.trained, replace(kept, trained=_others(kept.trained, named))
        require(not torch.isin(arriving, named).any(), f"the new data has rows that {path.name} removes: drop them")
        if count := int(torch.isin(named, tested).sum()):
            self.warnings.append(
                f"Of the rows to remove, {count:,} are test rows. Those are read from your files, not stored."
            )
        if unknown := list(compress(names, (~torch.isin(named, torch.cat([seen, tested]))).tolist())):
            print(printable(f"Not found: {listed(unknown)}"), file=sys.stderr)  # A warning would store these ids.
            self.warnings.append(
                f"Of the rows to remove, {len(unknown):,} of {len(named):,} are none of this run's rows. "
                "If they should be, they are written differently, and were not removed."
            )
        return torch.isin(held, named)


def _others(values: Tensor, named: Tensor) -> Tensor:
    return values[~torch.isin(values, named)]
