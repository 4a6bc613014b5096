from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cl_replay.replay import Everything, Offer, PerClass, Reservoir, TaskBalanced
from cl_replay.replay.buffers import Memory


def fill(buffer, sizes, seed=0):
    memory = Memory(buffer, seed)
    for size in sizes:
        memory.add_task(torch.zeros(size, dtype=torch.long))
    return memory


def test_task_balanced_wastes_no_slot():
    sizes = [fill(TaskBalanced(100), [500, 30, 500][:tasks]).sizes for tasks in (1, 2, 3)]
    assert sizes == [[100], [70, 30], [35, 30, 35]]
    assert fill(TaskBalanced(17), [20] * 3).sizes == [6, 6, 5]


def test_per_class_keeps_a_small_class_whole():
    labels = torch.tensor([0] * 50 + [1] * 3 + [2] * 40)
    memory = Memory(PerClass(20), 0)
    memory.add_task(labels)
    assert labels[memory.kept[0]].bincount().tolist() == [20, 3, 20]
    assert memory.sizes == [43]


def test_everything():
    assert [kept.tolist() for kept in fill(Everything(), [2, 3]).kept] == [[0, 1], [0, 1, 2]]


@given(
    st.sampled_from([Reservoir, TaskBalanced]),
    st.integers(0, 60),
    st.lists(st.integers(1, 40), min_size=1, max_size=7),
)
def test_a_capacity_is_filled_with_distinct_samples_that_were_still_at_hand(kind, capacity, sizes):
    memory = Memory(kind(capacity), 0)
    for task, size in enumerate(sizes):
        at_hand = [*(set(kept.tolist()) for kept in memory.kept), set(range(size))]
        memory.add_task(torch.zeros(size))
        assert sum(memory.sizes) == min(capacity, sum(sizes[: task + 1]))
        for kept, allowed in zip(memory.kept, at_hand, strict=True):
            assert len(kept.unique()) == len(kept)
            assert set(kept.tolist()) <= allowed


class OffByOne(Reservoir):
    def choose(self, offer):
        return super().choose(replace(offer, seen=offer.seen + bool(offer.kept)))


@pytest.mark.parametrize(("kind", "uniform"), [(Reservoir, True), (OffByOne, False)])
def test_reservoir_keeps_every_sample_equally_often(kind, uniform):
    counts, buffer, rng = torch.zeros(9), kind(3), torch.Generator().manual_seed(0)
    labels = torch.zeros(9).split([4, 2, 3])
    for _ in range(1500):
        kept = []
        for seen in (0, 4, 6):
            kept = buffer.choose(Offer(kept, seen, labels.__getitem__, None, rng))
        counts[torch.cat([kept[0], 4 + kept[1], 6 + kept[2]])] += 1
    assert (stats.chisquare(counts.double()).pvalue > 0.001) == uniform


@pytest.mark.parametrize("tasks", [3, 30])
def test_a_memorys_state_comes_back(tasks):
    first, second = Memory(Reservoir(25), 0), Memory(Reservoir(25), 0)
    for _ in range(tasks):
        first.add_task(torch.zeros(9))
    second.load_state_dict(first.state_dict())
    assert [kept.tolist() for kept in second.kept] == [kept.tolist() for kept in first.kept]
