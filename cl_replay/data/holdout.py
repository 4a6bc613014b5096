"""Decides which rows are held out. No other code decides what is trained on and what is measured."""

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
"""Equal rows that make up more than this share of the data count as a common case, and not as copies."""
FEWEST_TIMES = 10
"""A period with fewer distinct times than this is cut into blocks by the order of its rows."""


class Holdout:
    """Puts each row on one *side* of the split: among the training rows, or among the held-out rows.

    Rows with the same id form a group, and so do copies of one row. One row of each group is its *leader*. Sides
    are chosen for the leaders, and every other row follows its leader.

    Args:
        source: The rows.
        kind: The setting `data.holdout`.
        seed: Chooses the validation rows. The test rows do not depend on it.
        first_task: In an extension, how many tasks come before these.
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
        """Whether a row gets its side by itself, regardless of its group and of earlier runs."""

    def apply(self, tasks: list[Task], validation: float, earlier_sides: Tensor | int) -> list[Task]:
        """Returns the tasks, with their held-out rows moved from `train` to `test`.

        With a `validation` share, `test` holds the validation rows, and the real test rows are not used at all.
        `earlier_sides` says which side each row had in the runs that this one extends.
        """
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
                f"{count:,} rows would move between the training and the test set, since they or their data.id "
                f"were on the other side before. They {fate}."
            )
            if is_fixed:
                tasks = [task.among(settled == is_held) for task in tasks]
        tasks = [replace(task.among(~settled), test=task.among(settled).train) for task in tasks]
        self._note_copies(tasks)
        if self.kind == "none" and not validation:
            for task in tasks:
                # A row that equals one that was trained on says nothing about the next period.
                task.next = task.among((earlier != TRAINED) | self.has_id).train
        return tasks

    def _leaders(self, tasks: list[Task], is_alone: Tensor) -> Tensor:
        """Returns each row's leader, which is a row of its group from the first task that has the group.

        The choice does not depend on the run's seed. A row for which `is_alone` is true leads itself.
        """
        count, rank = len(self.rows), torch.full_like(self.rows, len(tasks))
        for number, task in reversed(list(enumerate(tasks))):
            rank[task.train] = number
        rank += self.source.is_test * (len(tasks) + 1)
        # Within that task the leader is drawn at random, since every owner's first row may be from the same day.
        order = torch.randperm(count, generator=generator(0, "leaders"))
        places = rank[order] * count + self.rows
        first = self.rows.scatter_reduce(0, self.groups[order], places, "amin", include_self=False)
        return self.rows.where(is_alone, order[first[self.groups] % count])

    def _test_rows(self, tasks: list[Task], leaders: Tensor) -> Tensor:
        """Chooses the test rows of a source that has no test split, as a mask, and records them in the summary."""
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
        """Returns a mask of the validation rows, or of the test rows if the `validation` share is 0."""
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
        """Adds a note if some test rows belong to a group that is also trained on."""
        is_trained = torch.zeros_like(self.has_id)
        is_trained[self.groups[torch.cat([task.train for task in tasks])]] = True
        test = self.groups[torch.cat([task.test for task in tasks])]
        if count := is_trained[test].sum():
            how = "equal a training sample" if self.source.ids is None else "have the id of a training sample"
            self.source.summary.notes.append(f"{count:,} of the {len(test):,} test samples {how}.")


def _at_random(rows: Tensor, share: float, rng: torch.Generator) -> Tensor:
    """Chooses this share of the rows. It takes at least one if there are two, and never takes all."""
    count = min(max(1, round(share * len(rows))), len(rows) - 1)
    return rows[torch.randperm(len(rows), generator=rng)[:count]]


def _in_blocks(times: Tensor, share: float) -> Tensor:
    """Marks the rows in the middle of a period's first half and of its second half.

    Together the two blocks have about this `share` of the rows. Rows with the same time stay together.
    """
    if len(times.unique()) < FEWEST_TIMES:
        times = times.argsort(stable=True).argsort()
    progress = torch.searchsorted(times.sort().values, times) / len(times)
    return (2 * progress - 0.5 + share / 2 + 1e-6) % 1 < share
