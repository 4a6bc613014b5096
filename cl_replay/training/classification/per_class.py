"""Each class's recall, and how far it has fallen."""

from collections import defaultdict
from typing import Any

import numpy as np

from cl_replay.data.readers.reading import listed
from cl_replay.data.task_stream import TaskStream
from cl_replay.files import printable
from cl_replay.training.classification.evaluation import Measurement
from cl_replay.training.history import History


def record(history: History, stream: TaskStream, measured: Measurement, count: int) -> None:
    """Of the first `count` tasks. A class that recurs has a best recall in each task, on that task's rows."""
    layout, predicted = stream.layout, measured.predicted.tolist()
    totals: dict[tuple[int, str], Any] = defaultdict(lambda: np.zeros(3))
    average = sum(len(y) for _, y in stream.test[:count]) / sum(map(len, layout.outputs[:count]))
    rare = set()
    for task, (_, y) in enumerate(stream.test[:count]):
        outputs = layout.outputs[task]
        sizes = y.cpu().bincount(minlength=len(predicted))[outputs].numpy()
        right = measured.right_by_class[task, outputs].numpy()
        if task >= len(history.best_recalls):
            history.best_recalls.append([0.0] * len(outputs))
        best = np.maximum(history.best_recalls[task], right / sizes.clip(1))
        history.best_recalls[task] = best.tolist()
        for key, *own in zip(
            zip(outputs, layout.names[task], strict=True), sizes, right, best * sizes, strict=True
        ):
            totals[key] += own
            if 0 < own[0] < max(average, len(y) / len(outputs)) / 2:
                rare.add(key)
    history.per_class = [
        {
            "name": name,
            "recall": float(right / size) if size else None,
            "best_recall": float(best / size) if size else None,
            "test_samples": int(size),
            "predicted": predicted[output],
        }
        for (output, name), (size, right, best) in totals.items()
    ]
    missed = (name for output, name in totals if (output, name) in rare and not predicted[output])
    history.never_predicted = list(dict.fromkeys(missed))


def summary(history: History) -> list[str]:
    """A note names the rare classes that are never predicted, so here are only the others."""
    tested = [each for each in history.per_class if each["test_samples"]]
    lowest = sorted(tested, key=lambda each: each["recall"])[:3]
    cells = [f"{listed([each['name']])} {100 * each['recall']:.2f}" for each in lowest]
    missed = [
        each["name"] for each in tested if not each["predicted"] and each["name"] not in history.never_predicted
    ]
    lines = [f"Lowest recall: {'   '.join(cells)}"] * bool(cells) + [f"Never predicted: {listed(missed)}"] * bool(
        missed
    )
    return [printable(line) for line in lines]
