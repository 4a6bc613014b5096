"""Each class's recall, and how far it has fallen."""

from collections import Counter, defaultdict
from operator import itemgetter
from typing import Any

import torch

from cl_replay.checkpoints.history import History
from cl_replay.data.layout import Layout
from cl_replay.errors import listed
from cl_replay.training.classification.evaluation import Answers

NO_SAMPLES = dict.fromkeys(["label", "guess"], torch.empty(0))


def record(history: History, layout: Layout, answers: Answers, tasks: int) -> None:
    """Updates the history with the recall of each class in the first `tasks` tasks.

    A class that appears in several tasks has a separate best recall in each, and these are then averaged.
    """
    found = [answers.get(task, NO_SAMPLES) for task in range(tasks)]
    predicted = Counter(guess for each in found for guess in each["guess"].tolist())
    average = predicted.total() / sum(map(len, layout.outputs[:tasks]))
    totals: dict[tuple[int, str], Any] = defaultdict(Counter)
    history.best_recalls += [[0.0] * len(each) for each in layout.outputs[len(history.best_recalls) : tasks]]
    for each, outputs, names, best in zip(found, layout.outputs, layout.names, history.best_recalls, strict=False):
        labels = each["label"]
        sizes, right = Counter(labels.tolist()), Counter(labels[labels == each["guess"]].tolist())
        for number, (output, name) in enumerate(zip(outputs, names, strict=True)):
            size = sizes[output]
            best[number] = max(best[number], right[output] / max(1, size))
            is_rare = 0 < size < max(average, len(labels) / len(outputs)) / 2
            totals[output, name].update(size=size, right=right[output], best=best[number] * size, rare=is_rare)
    history.per_class, history.never_predicted = [], []
    for (output, name), total in totals.items():
        size = total["size"]
        history.per_class.append(
            {
                "name": name,
                "recall": total["right"] / size if size else None,
                "best_recall": total["best"] / size if size else None,
                "test_samples": size,
                "predicted": predicted[output],
            }
        )
        if total["rare"] and not predicted[output] and name not in history.never_predicted:
            history.never_predicted.append(name)


def lowest_recalls(history: History) -> str:
    """The three classes with the lowest recall, as text. It is empty if no class has been tested."""
    lowest = sorted((each for each in history.per_class if each["test_samples"]), key=itemgetter("recall"))[:3]
    return "   ".join(f"{listed([each['name']])} {100 * each['recall']:.2f}" for each in lowest)
