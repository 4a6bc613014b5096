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

    def __init__(self, source: Source, kind: str | None, seed: int, first_task: int) -> None:
        self.source, self.kind, self.seed, self.first_task = source, kind, seed, first_task
        self.rows = torch.arange(len(source.y))
        self.by_time = kind == "time" or (kind != "rows" and source.times is not None)
        keys, self.has_id = source.identities(), torch.zeros_like(source.is_test)
        if source.ids is not None:
            self.has_id = (source.ids != "").to_torch()
            keys = keys.where(~self.has_id, torch.tensor(source.ids.hash().to_numpy().view("int64")))
        _, self.groups, sizes = keys.unique(return_inverse=True, return_counts=True)
        is_common = ~self.has_id & (sizes[self.groups] > max(1, COMMON * len(keys)))
        self.is_free = is_common | (kind == "rows")
        """Whether a row takes its side by itself, whatever its group and the earlier runs did."""

    def apply(self, tasks: list[Task], validation: float, earlier_sides: Tensor | int) -> list[Task]:
        """Each task with its held-out rows as `test`. With `validation`, the test rows are not used at all."""
        is_held = self.source.is_test
        # A stated test set stays as it was published, even if it has copies of training samples.
        is_fixed = bool(is_held.any()) and not validation
        leaders = self._leaders(tasks, is_alone=self.is_free | (~self.has_id & is_fixed))
        if is_held.any():
            require(
                self.kind in (None, "rows"),
                "the source has a test split of its own: unset data.holdout, or name only train in data.splits",
            )
        else:
            is_held = self._test_rows(tasks, leaders)
        if validation:
            tasks = [task.among(~is_held) for task in tasks]
            is_held = self._choose(tasks, leaders, validation)
        earlier = torch.where(self.is_free, UNSEEN, earlier_sides)
        settled = is_held.where(earlier == UNSEEN, earlier == HELD_OUT)[leaders]
        if count := (settled != is_held).sum():
            fate = "are left out" if is_fixed else "stay in the set that they were in"
            self.source.summary.warnings.append(
                f"{count:,} rows would change between the training and the test set, "
                f"where they or their data.id were before. They {fate}."
            )
            if is_fixed:
                tasks = [task.among(settled == is_held) for task in tasks]
        tasks = [replace(task.among(~settled), test=task.among(settled).train) for task in tasks]
        self._note_copies(tasks)
        if self.kind == "none" and not validation:
            for task in tasks:
                # A row that equals one that was trained on is no news.
                task.next = task.among((earlier != TRAINED) | self.has_id).train
        return tasks

    def _leaders(self, tasks: list[Task], is_alone: Tensor) -> Tensor:
        """For each row, a row of its group from the group's first task. No seed changes which."""
        count, rank = len(self.rows), torch.full_like(self.rows, len(tasks))
        for number, task in reversed(list(enumerate(tasks))):
            rank[task.train] = number
        rank += self.source.is_test * (len(tasks) + 1)
        # By chance within that task, since the first rows of all owners may be from one day.
        order = torch.randperm(count, generator=generator(0, "leaders"))
        places = rank[order] * count + self.rows
        first = self.rows.scatter_reduce(0, self.groups[order], places, "amin", include_self=False)
        return self.rows.where(is_alone, order[first[self.groups] % count])

    def _test_rows(self, tasks: list[Task], leaders: Tensor) -> Tensor:
        """Whether each row is for testing, in a source that has no test split. The summary gains that split."""
        name, is_held, summary = "none", self.source.is_test, self.source.summary
        if self.kind != "none":
            name = "blocks of time" if self.by_time else "every fifth sample of each class"
            if (leaders != self.rows)[self.has_id].any():
                name += ", with all rows of the same id"
            # The rows of no task are divided too, so that the summary counts the whole source.
            is_used = is_held.index_fill(0, torch.cat([task.train for task in tasks]), True)
            unused = Task(self.rows[~is_used], list(range(len(self.source.classes))))
            is_held = self._choose([*tasks, unused], leaders, validation=0)
        count = int(is_held.sum())
        summary.splits["train"]["samples"] -= count
        summary.add_split(name, count)
        return is_held

    def _choose(self, tasks: list[Task], leaders: Tensor, validation: float) -> Tensor:
        """Whether each row is for validation, or with a share of 0, for testing."""
        is_held, is_leader = torch.zeros_like(self.has_id), leaders == self.rows
        times = self.rows if self.source.times is None else self.source.times
        for number, task in enumerate(tasks, self.first_task):
            task, rng = task.among(is_leader), generator(self.seed, "validation", number)
            if self.by_time:
                is_held[task.train] = _in_blocks(times[task.train], validation or TEST_SHARE)
            else:
                for rows in task.by_class(self.source.y):
                    is_held[_at_random(rows, validation, rng) if validation else every_fifth(rows)] = True
        return is_held[leaders]

    def _note_copies(self, tasks: list[Task]) -> None:
        is_trained = torch.zeros_like(self.has_id)
        is_trained[self.groups[torch.cat([task.train for task in tasks])]] = True
        test = self.groups[torch.cat([task.test for task in tasks])]
        if count := is_trained[test].sum():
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
