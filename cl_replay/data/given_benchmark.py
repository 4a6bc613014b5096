"""A user's Avalanche benchmark as tasks. Labels and task labels are those that its samples give."""

import itertools
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from cl_replay.common.limits import MAX_TASKS
from cl_replay.data import storage
from cl_replay.data.readers.arrays import as_array
from cl_replay.data.readers.reading import Raw, listed
from cl_replay.data.summary import Summary
from cl_replay.data.tasks import Samples, Task
from cl_replay.errors import UsageError, require


@dataclass
class Experience:
    samples: Samples
    heads: Tensor
    """Each sample's task label."""
    is_random: bool = False

    def pairs(self) -> set[tuple[int, int]]:
        return set(zip(self.heads.tolist(), self.samples.y.tolist(), strict=True))


def read_benchmark(benchmark: Any, scenario: str | None) -> tuple[list[Task], str, Summary]:
    """One task for each training experience, read through the eval transforms, and the scenario."""
    forms: set[str] = set()
    trains, tests = (_read_stream(benchmark, name, forms) for name in ("train", "test"))
    pairs = set().union(*(train.pairs() for train in trains))
    labels = sorted({label for _, label in pairs})
    reuses_labels = len(labels) < len(pairs)
    scenario = scenario or ("task" if len({head for head, _ in pairs}) > 1 else "class")
    require(
        scenario != "class" or not reuses_labels,
        "this benchmark's tasks reuse their labels, so data.scenario must be task or domain",
    )
    others = [f"the stream {name}" for name in getattr(benchmark, "streams", {}) if name not in ("train", "test")]
    sizes = [sum(len(each.heads) for each in stream) for stream in (trains, tests)]
    summary = Summary.of(
        ["train_stream", "test_stream"], sizes, list(map(str, labels)), None, Raw([], left_out=others)
    )
    if any(each.is_random for each in (*trains, *tests)):
        summary.warnings.append("The benchmark's eval transform is random, and each sample keeps one draw of it.")
    if scenario == "class" and len(trains) > 1 and all(train.pairs() == pairs for train in trains):
        summary.notes.append("Every task has all labels, so this is the same as the domain scenario.")
    if len(tests) != len(trains):
        tests = _tests_by_class(trains, tests, reuses_labels, summary)
    tasks = [_task(number, *pair, scenario) for number, pair in enumerate(zip(trains, tests, strict=True))]
    return tasks, scenario, summary


def _task(number: int, train: Experience, test: Experience, scenario: str) -> Task:
    heads = torch.cat([train.heads, test.heads]).unique().tolist()
    require(
        scenario != "task" or len(heads) == 1,
        f"experience {number} has the task labels {listed(heads)}, but one task has one head: "
        "split it by task label, or set data.scenario to class or domain",
    )
    # By first appearance, so that it makes no difference how the benchmark numbers its classes.
    classes = list(dict.fromkeys(train.samples.y.tolist()))
    strangers = sorted(set(test.samples.y.tolist()) - set(classes))
    require(not strangers, f"experience {number} tests classes that it does not train: {strangers[:5]}")
    require(len(test.heads), f"experience {number} has no test samples")
    return Task(
        train.samples.among(classes), test.samples.among(classes), classes, list(map(str, classes)), heads[0]
    )


def _tests_by_class(
    trains: list[Experience], tests: list[Experience], reuses_labels: bool, summary: Summary
) -> list[Experience]:
    """Where the two streams do not pair off, a task is tested on all test samples of its classes."""
    held = [test.pairs() for test in tests]
    require(
        sum(map(len, held)) == len(set().union(*held)),
        f"the benchmark has {len(trains)} training but {len(tests)} test experiences, and those share classes, "
        "so it is unknown which tests which: give it one test experience for each",
    )
    whole, heads = Samples.joined([test.samples for test in tests]), torch.cat([test.heads for test in tests])
    # One test set for all tasks may carry no task labels, which then matter only where labels are reused.
    by_label_alone = len(heads.unique()) == 1 and not reuses_labels
    own, used = [], torch.zeros_like(heads, dtype=torch.bool)
    for train in trains:
        chosen = torch.isin(whole.y, train.samples.y) & (by_label_alone | torch.isin(heads, train.heads))
        own_heads = train.heads[:1].expand(int(chosen.sum())) if by_label_alone else heads[chosen]
        own.append(Experience(whole.take(chosen), own_heads))
        used |= chosen
    summary.notes.append("The streams differ in length, so each task is tested on all test samples of its classes.")
    if not used.all():
        summary.left_out.append(f"{int((~used).sum()):,} test samples of classes that no experience trains")
    return own


def _read_stream(benchmark: Any, name: str, forms: set[str]) -> list[Experience]:
    experiences = list(itertools.islice(getattr(benchmark, f"{name}_stream", ()), MAX_TASKS + 1))
    require(
        0 < len(experiences) <= MAX_TASKS,
        f"data.benchmark must be an Avalanche benchmark with a {name}_stream of 1 to {MAX_TASKS:,} experiences",
    )
    return [_read(f"{name} experience {number}", each.dataset, forms) for number, each in enumerate(experiences)]


def _read(where: str, dataset: Any, forms: set[str]) -> Experience:
    """`forms` gathers the dtype and shape of every input of the benchmark."""
    require(len(dataset), f"the benchmark's {where} is empty")
    dataset, labels, heads = dataset.eval(), [], []
    first = _as_array(where, dataset[0][0])
    x = storage.allocate([len(dataset), *first.shape], first.dtype)
    for row in range(len(x)):
        sample = dataset[row]
        require(isinstance(sample, tuple | list) and len(sample) > 1, f"a sample of {where} has no label")
        own = _as_array(where, sample[0])
        forms.add(f"{own.dtype} {own.shape}")
        require(len(forms) == 1, f"the benchmark's eval transform must give one shape and dtype, not {forms}")
        x[row] = own
        labels.append(_whole_number(f"a label of {where}", sample[1]))
        # As in Avalanche, the task label comes last.
        heads.append(_whole_number(f"a task label of {where}", sample[-1]) if len(sample) > 2 else 0)
    is_random = any(not np.array_equal(own, _as_array(where, dataset[row][0])) for row, own in enumerate(x[:4]))
    return Experience(Samples(torch.from_numpy(x), torch.tensor(labels)), torch.tensor(heads), is_random)


def _whole_number(what: str, value: Any) -> int:
    with suppress(AttributeError, ValueError, RuntimeError):  # It is no tensor or array of one number.
        value = value.item()
    if isinstance(value, int | float) and value >= 0 and value % 1 == 0:
        return int(value)
    raise UsageError(f"{what} must be one whole number of 0 or more, not {listed([value])}")


def _as_array(where: str, given: Any) -> np.ndarray:
    require(not isinstance(given, list | tuple), f"an input of {where} must be one tensor or picture, not several")
    x = as_array(where, pil_to_tensor(given) if isinstance(given, Image.Image) else given)
    require(np.isfinite(x).all(), f"{where} holds NaN or infinity")
    return x
