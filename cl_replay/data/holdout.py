"""Which rows are held out. No other code decides what is trained on and what is measured."""

from dataclasses import replace

import torch
from torch import Tensor

from cl_replay.common.seeding import generator
from cl_replay.data.seen import HELD_OUT, TRAINED, UNSEEN
from cl_replay.data.source import Source
from cl_replay.data.tasks import Task, every_fifth
from cl_replay.errors import require

TEST_SHARE = 0.2
COMMON = 0.02
"""Equal rows that make up more than this share of the data are taken for a common case, and not for copies."""
FEWEST_TIMES = 10
"""A period with fewer distinct times is cut into blocks by the order of its rows."""


class Holdout:
    """Rows that belong together go to the same side: those of one owner, and copies of one row.

    One of them is the *leader*, whose side the others take. `kind` is the setting `data.holdout`.
    """

    def __init__(self, source: Source, tasks: list[Task], kind: str | None, seed: int, first_task: int) -> None:
        self.source, self.tasks, self.kind, self.seed, self.first_task = source, tasks, kind, seed, first_task
        self.rows, self.is_stated = torch.arange(len(source.y)), bool(source.is_test.any())
        self.by_time = kind == "time" or (kind != "rows" and source.times is not None)
        require(
            not (self.is_stated and kind in ("time", "none")),
            "the source has a test split of its own: unset data.holdout, or name only train in data.splits",
        )
        keys, self.has_id = source.identities(), torch.zeros_like(source.is_test)
        if source.ids is not None:
            self.has_id = torch.from_numpy((source.ids != "").to_numpy())
            keys = keys.where(~self.has_id, torch.tensor(source.ids.hash().to_numpy().view("int64")))
        _, self.groups, sizes = keys.unique(return_inverse=True, return_counts=True)
        self.is_common = ~self.has_id & (sizes[self.groups] > max(1, COMMON * len(keys)))

    def apply(self, validation: float, earlier_sides: Tensor | None) -> list[Task]:
        """Each task with its held-out rows as `test`. With `validation`, the test rows are not used at all."""
        tasks, summary, is_fixed = self.tasks, self.source.summary, self.is_stated and not validation
        # A stated test set stays as it was published, even if it has copies of training samples.
        leaders = self._leaders(is_alone=~self.has_id if is_fixed else self.is_common)
        is_held = self.source.is_test if self.is_stated else self._test_rows(leaders)
        if validation:
            tasks = [task.among(~is_held) for task in tasks]
            is_held = self._choose(tasks, leaders, validation)
        sides = torch.where(is_held, HELD_OUT, TRAINED)
        if earlier_sides is None or self.kind == "rows":
            earlier_sides = torch.full_like(sides, UNSEEN)
        earlier_sides = earlier_sides.masked_fill(self.is_common, UNSEEN)
        settled = sides.where(earlier_sides == UNSEEN, earlier_sides)[leaders]
        if count := int((settled != sides).sum()):
            fate = "are left out" if is_fixed else "keep that side"
            summary.warnings.append(f"{count:,} rows {fate}, since they or their data.id were on the other before.")
        tasks = [task.among(settled == sides) for task in tasks] if is_fixed else tasks
        is_held = settled == HELD_OUT
        tasks = [replace(task.among(~is_held), test=task.among(is_held).train) for task in tasks]
        self._note_copies(tasks)
        if self.kind == "none" and not validation:
            # A row that repeats an earlier run's is no news.
            is_new = (earlier_sides != TRAINED) | self.has_id
            return [replace(task, next=task.among(is_new).train) for task in tasks]
        return tasks

    def _leaders(self, is_alone: Tensor) -> Tensor:
        """For each row, a row of its group from the group's first task. No seed changes which."""
        if self.kind == "rows":
            return self.rows
        rank = torch.full_like(self.rows, len(self.tasks))
        for number, task in reversed(list(enumerate(self.tasks))):
            rank[task.train] = number
        rank += self.source.is_test * (len(self.tasks) + 1)
        # By chance within that task, since the first rows of all owners may be from one day.
        order = torch.randperm(len(rank), generator=generator(0, "leaders"))
        places = rank[order] * len(rank) + self.rows
        first = self.rows.scatter_reduce(0, self.groups[order], places, "amin", include_self=False)
        return self.rows.where(is_alone, order[first[self.groups] % len(rank)])

    def _test_rows(self, leaders: Tensor) -> Tensor:
        source, is_held = self.source, self.source.is_test
        name = "blocks of time" if self.by_time else "every fifth sample of each class"
        if self.kind == "none":
            name = "none"
        else:
            # The rows of no task are divided too, so that the summary counts the whole source.
            is_used = is_held.index_fill(0, torch.cat([task.train for task in self.tasks]), True)
            unused = Task(self.rows[~is_used], list(range(len(source.classes))))
            is_held = self._choose([*self.tasks, unused], leaders, None)
        if self.kind != "rows" and len(self.rows[self.has_id]) > len(leaders[self.has_id].unique()):
            name += ", with all rows of the same id"
        source.summary.splits["train"]["samples"] -= int(is_held.sum())
        source.summary.add_split(name, int(is_held.sum()))
        return is_held

    def _choose(self, tasks: list[Task], leaders: Tensor, validation: float | None) -> Tensor:
        """Whether each row is for validation, or with no share given, for testing."""
        is_held = torch.zeros_like(self.has_id)
        for number, task in enumerate(tasks, self.first_task):
            task, rng = task.among(leaders == self.rows), generator(self.seed, "validation", number)
            if self.by_time:
                times = self.rows if self.source.times is None else self.source.times
                is_held[task.train] = _in_blocks(times[task.train], validation or TEST_SHARE)
                continue
            for rows in task.by_class(self.source.y):
                is_held[_at_random(rows, validation, rng) if validation else every_fifth(rows)] = True
        return is_held[leaders]

    def _note_copies(self, tasks: list[Task]) -> None:
        train, test = (
            self.groups[torch.cat([getattr(task, side) for task in tasks])] for side in ("train", "test")
        )
        if count := int(torch.zeros_like(self.has_id).index_fill(0, train, True)[test].sum()):
            how = "equal a training sample" if self.source.ids is None else "have the id of a training sample"
            self.source.summary.notes.append(f"{count:,} of the {len(test):,} test samples {how}.")


def _at_random(rows: Tensor, share: float, rng: torch.Generator) -> Tensor:
    """At least one, and never all."""
    count = min(max(1, round(share * len(rows))), len(rows) - 1)
    return rows[torch.randperm(len(rows), generator=rng)[:count]]


def _in_blocks(times: Tensor, share: float) -> Tensor:
    """Whether each row is in the middle of the period's first or second half. Rows of one time stay together."""
    if len(times.unique()) < FEWEST_TIMES:
        times = times.argsort(stable=True).argsort()
    progress = torch.searchsorted(times.sort().values, times) / len(times)
    return (2 * progress - 0.5 + share / 2 + 1e-6) % 1 < share
