"""A user's Avalanche benchmark as tasks. Labels and task labels are those that its samples give."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from cl_replay.data import storage
from cl_replay.data.readers.reading import Raw, listed
from cl_replay.data.summary import Summary
from cl_replay.data.tasks import Samples, Task
from cl_replay.errors import UsageError, require
from cl_replay.limits import MAX_TASKS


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
    require(hasattr(benchmark, "train_stream"), "data.benchmark is not an Avalanche benchmark with a train_stream")
    require(hasattr(benchmark, "test_stream"), "data.benchmark has no test_stream")
    trains, tests = _read_stream("train", benchmark.train_stream), _read_stream("test", benchmark.test_stream)
    shapes = {tuple(each.samples.x.shape[1:]) for each in (*trains, *tests)}
    require(len(shapes) == 1, f"the benchmark's eval transform must give one shape, not {listed(sorted(shapes))}")
    dtypes = {str(each.samples.x.dtype) for each in (*trains, *tests)}
    require(len(dtypes) == 1, f"the benchmark's eval transform must give one dtype, not {listed(sorted(dtypes))}")
    pairs = set().union(*(train.pairs() for train in trains))
    labels = sorted({label for _, label in pairs})
    scenario = scenario or ("task" if len({head for head, _ in pairs}) > 1 else "class")
    require(
        scenario != "class" or len(labels) == len(pairs),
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
        tests = _tests_by_class(trains, tests, summary)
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
    position = {label: index for index, label in enumerate(classes)}
    own = [Samples(x, torch.tensor([position[c] for c in y.tolist()])) for x, y in (train.samples, test.samples)]
    return Task(own[0], own[1], classes, [str(label) for label in classes], heads[0])


def _tests_by_class(trains: list[Experience], tests: list[Experience], summary: Summary) -> list[Experience]:
    """Where the two streams do not pair off, a task is tested on all test samples of its classes."""
    held = [test.pairs() for test in tests]
    require(
        sum(map(len, held)) == len(set().union(*held)),
        f"the benchmark has {len(trains)} training but {len(tests)} test experiences, and those share classes, "
        "so it is unknown which tests which: give it one test experience for each",
    )
    whole, heads = Samples.joined([test.samples for test in tests]), torch.cat([test.heads for test in tests])
    # One test set for all tasks may carry no task labels, which then matter only where labels are reused.
    trained = set().union(*(train.pairs() for train in trains))
    by_label_alone = len(heads.unique()) == 1 and len({label for _, label in trained}) == len(trained)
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


def _read_stream(name: str, stream: Any) -> list[Experience]:
    experiences = list(itertools.islice(stream, MAX_TASKS + 1))
    require(
        0 < len(experiences) <= MAX_TASKS, f"the benchmark's {name} stream must have 1 to {MAX_TASKS:,} experiences"
    )
    return [_read(f"{name} experience {number}", each.dataset) for number, each in enumerate(experiences)]


def _read(where: str, dataset: Any) -> Experience:
    require(len(dataset), f"the benchmark's {where} is empty")
    dataset = dataset.eval()
    first, labels, heads = _as_tensor(where, dataset[0][0]), [], []

    def read(row: int) -> Tensor:
        sample = dataset[row]
        require(isinstance(sample, tuple | list) and len(sample) > 1, f"a sample of {where} has no label")
        x = _as_tensor(where, sample[0])
        if (x.shape, x.dtype) != (first.shape, first.dtype):
            found = f"{first.dtype} {tuple(first.shape)} and {x.dtype} {tuple(x.shape)}"
            raise UsageError(f"the benchmark's eval transform must give one shape and dtype, not {found}")
        labels.append(_whole_number(f"a label of {where}", sample[1]))
        # As in Avalanche, the task label comes last.
        heads.append(_whole_number(f"a task label of {where}", sample[-1]) if len(sample) > 2 else 0)
        return x[None]

    x = storage.collect(map(read, range(len(dataset))), len(dataset))
    require(all(chunk.isfinite().all() for chunk in storage.chunks(x)), f"{where} holds NaN or infinity")
    is_random = any(not torch.equal(x[row], _as_tensor(where, dataset[row][0])) for row in range(min(4, len(x))))
    return Experience(Samples(x, torch.tensor(labels)), torch.tensor(heads), is_random)


def _whole_number(what: str, value: Any) -> int:
    if isinstance(value, Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, int | float) and value >= 0 and value % 1 == 0:
        return int(value)
    raise UsageError(f"{what} must be one whole number of 0 or more, not {listed([value])}")


def _as_tensor(where: str, sample: Any) -> Tensor:
    if isinstance(sample, Image.Image):
        return pil_to_tensor(sample)
    if not isinstance(sample, Tensor | np.ndarray) or not sample.ndim:
        raise UsageError(f"an input of {where} must be one tensor or picture, not this {type(sample).__name__}")
    x = torch.as_tensor(sample).detach().cpu()
    return x.float() if x.dtype == torch.bfloat16 else x
