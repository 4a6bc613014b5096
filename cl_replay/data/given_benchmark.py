"""A user's Avalanche benchmark as tasks. Labels and task labels are those that its samples give."""

import itertools
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from more_itertools import all_unique
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from cl_replay.common.limits import MAX_TASKS
from cl_replay.data.readers.arrays import as_array
from cl_replay.data.readers.datasets import Pair, are_equal, read_rows
from cl_replay.data.readers.reading import Raw, listed
from cl_replay.data.summary import Summary
from cl_replay.data.tasks import Samples, Task
from cl_replay.errors import UsageError, require


class Experience(NamedTuple):
    samples: Samples
    heads: Tensor
    """Each sample's task label."""

    def pairs(self) -> set[tuple[int, int]]:
        return set(zip(self.heads.tolist(), self.samples.y.tolist(), strict=True))


def read_benchmark(benchmark: Any, scenario: str | None) -> tuple[list[Task], str, Summary]:
    """One task for each training experience, read through the eval transforms, and the scenario."""
    raw, forms = Raw([]), set[str]()
    trains, tests = (_read_stream(benchmark, name, forms, raw) for name in ("train", "test"))
    pairs = set().union(*map(Experience.pairs, trains))
    labels = sorted({label for _, label in pairs})
    reuses_labels = len(labels) < len(pairs)
    scenario = scenario or ("task" if len({head for head, _ in pairs}) > 1 else "class")
    require(
        scenario != "class" or not reuses_labels,
        "this benchmark's tasks reuse their labels, so data.scenario must be task or domain",
    )
    raw.leave_out("the streams", getattr(benchmark, "streams", ()), ("train", "test"))
    sizes = [sum(len(each.heads) for each in stream) for stream in (trains, tests)]
    if len(tests) != len(trains):
        tests = _tests_by_class(trains, tests, reuses_labels, raw)
    tasks = [_task(number, *pair, scenario) for number, pair in enumerate(zip(trains, tests, strict=True))]
    return tasks, scenario, Summary.of(["train_stream", "test_stream"], sizes, list(map(str, labels)), None, raw)


def _task(number: int, train: Experience, test: Experience, scenario: str) -> Task:
    heads = torch.cat([train.heads, test.heads]).unique().tolist()
    require(
        scenario != "task" or len(heads) == 1,
        f"experience {number} has the task labels {listed(heads)}, but one task has one head: "
        "split it by task label, or set data.scenario to class or domain",
    )
    # By first appearance, so that it makes no difference how the benchmark numbers its classes.
    classes = list(dict.fromkeys(train.samples.y.tolist()))
    strangers = np.setdiff1d(test.samples.y, classes)
    require(not len(strangers), f"experience {number} tests classes that it does not train: {listed(strangers)}")
    require(len(test.samples.y), f"experience {number} has no test samples")
    return Task(
        train.samples.among(classes), test.samples.among(classes), classes, list(map(str, classes)), heads[0]
    )


def _tests_by_class(
    trains: list[Experience], tests: list[Experience], reuses_labels: bool, raw: Raw
) -> list[Experience]:
    """Where the two streams do not pair off, a task is tested on all test samples of its classes."""
    require(
        all_unique(pair for test in tests for pair in test.pairs()),
        f"the benchmark has {len(trains)} training but {len(tests)} test experiences, and those share classes, "
        "so it is unknown which tests which: give it one test experience for each",
    )
    whole, heads = Samples.joined([test.samples for test in tests]), torch.cat([test.heads for test in tests])
    # One test set for all tasks may carry no task labels, which then matter only where labels are reused.
    by_label_alone = len(heads.unique()) == 1 and not reuses_labels
    paired, unused = [], torch.ones_like(heads, dtype=torch.bool)
    for train in trains:
        chosen = torch.isin(whole.y, train.samples.y) & (by_label_alone | torch.isin(heads, train.heads))
        paired.append(Experience(whole.take(chosen), heads[:0] if by_label_alone else heads[chosen]))
        unused[chosen] = False
    raw.notes.append("The streams differ in length, so each task is tested on all test samples of its classes.")
    if unused.any():
        raw.left_out.append(f"{int(unused.sum()):,} test samples of classes that no experience trains")
    return paired


def _read_stream(benchmark: Any, name: str, forms: set[str], raw: Raw) -> list[Experience]:
    experiences = list(itertools.islice(getattr(benchmark, f"{name}_stream", ()), MAX_TASKS + 1))
    require(
        0 < len(experiences) <= MAX_TASKS,
        f"data.benchmark must be an Avalanche benchmark with a {name}_stream of 1 to {MAX_TASKS:,} experiences",
    )
    return [_read(f"{name} experience {n}", each.dataset.eval(), forms, raw) for n, each in enumerate(experiences)]


def _read(where: str, dataset: Any, forms: set[str], raw: Raw) -> Experience:
    """`forms` gathers the dtype and shape of every input of the benchmark."""

    def row(number: int) -> Pair:
        match dataset[number]:
            case [given, label, *rest]:
                x = _as_array(where, given)
                forms.add(f"{x.dtype} {x.shape}")
                require(
                    len(forms) == 1, f"the benchmark's eval transform must give one shape and dtype, not {forms}"
                )
                head = rest[-1] if rest else 0  # As in Avalanche, the task label comes last.
                return x, (_whole_number(where, label), _whole_number(where, head))
        raise UsageError(f"a sample of {where} has no label")

    x, labels = read_rows(where, len(dataset), row)
    if not are_equal(x[:4], (row(number)[0] for number in itertools.count())):
        raw.warnings = ["The benchmark's eval transform is random, and each sample keeps one draw of it."]
    y, heads = map(torch.tensor, zip(*labels, strict=True))
    return Experience(Samples(torch.from_numpy(x), y), heads)


def _whole_number(where: str, value: Any) -> int:
    with suppress(AttributeError, ValueError, RuntimeError):  # It is no tensor or array of one number.
        value = value.item()
    if isinstance(value, int | float) and value >= 0 and value % 1 == 0:
        return int(value)
    raise UsageError(
        f"each label and task label of {where} must be one whole number of 0 or more, not {listed([value])}"
    )


def _as_array(where: str, given: Any) -> np.ndarray:
    require(not isinstance(given, list | tuple), f"an input of {where} must be one tensor or picture, not several")
    x = as_array(where, pil_to_tensor(given) if isinstance(given, Image.Image) else given)
    require(np.isfinite(x).all(), f"{where} holds NaN or infinity")
    return x
