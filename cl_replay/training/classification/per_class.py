"""Each class's recall, and how far it has fallen."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from cl_replay.checkpoints.history import History
from cl_replay.common.files import printable
from cl_replay.data.layout import Layout
from cl_replay.data.readers.reading import listed
from cl_replay.replay.parts.access import Tensors


def record(history: History, layout: Layout, answers: list[Tensors | None]) -> None:
    """`answers` has each task's labels and guesses. A class that recurs has a best recall in each task."""
    predicted = Counter(guess for each in answers if each for guess in each["guess"].tolist())
    average = predicted.total() / sum(map(len, layout.outputs[: len(answers)]))
    totals: dict[tuple[int, str], Any] = defaultdict(lambda: np.zeros(3))
    rare = set()
    for task, (found, outputs, names) in enumerate(zip(answers, layout.outputs, layout.names, strict=False)):
        sizes = Counter(found["label"].tolist() if found else [])
        right = Counter(found["label"][found["label"] == found["guess"]].tolist() if found else [])
        if task >= len(history.best_recalls):
            history.best_recalls.append([0.0] * len(outputs))
        best = history.best_recalls[task]
        for number, (output, name) in enumerate(zip(outputs, names, strict=True)):
            best[number] = max(best[number], right[output] / max(1, sizes[output]))
            totals[output, name] += sizes[output], right[output], best[number] * sizes[output]
            if 0 < sizes[output] < max(average, sizes.total() / len(outputs)) / 2:
                rare.add((output, name))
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
    tested, lines = [each for each in history.per_class if each["test_samples"]], []
    if lowest := sorted(tested, key=lambda each: each["recall"])[:3]:
        lines.append(
            "Lowest recall: " + "   ".join(f"{listed([x['name']])} {100 * x['recall']:.2f}" for x in lowest)
        )
    if missed := [x["name"] for x in tested if not x["predicted"] and x["name"] not in history.never_predicted]:
        lines.append(f"Never predicted: {listed(missed)}")
    return list(map(printable, lines))
