"""An online epoch whose draws do not depend on the network, so that all are made before its first step."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from cl_replay.replay.access import Batch
from cl_replay.replay.objectives import CrossEntropy
from cl_replay.replay.retrieval import Uniform
from cl_replay.training.classification.step_memory import LiveMemory

if TYPE_CHECKING:
    from cl_replay.training.classifier import Classifier


def may_draw_ahead(module: "Classifier") -> bool:
    """For plain ER, in which nothing looks at the memory inside an epoch. The caller rules out users' code."""
    method, retrieval = module.method, module.method.retrieval
    return (
        type(retrieval) is Uniform
        and (retrieval.loss, retrieval.steps) == ("mean", 1)
        and all(type(each) is CrossEntropy for each in method.objectives.values())
        and not (method.updates or method.defining("on_store") or method.slot_columns)
        and not (module.stream.augment or module.evaluate_every)
    )


def whole_batches(module: "Classifier", memory: LiveMemory, rng: torch.Generator) -> Iterator[Batch]:
    """The new and the replayed rows of each step, as drawing and observing step by step would give them."""
    samples, labels = module.method.retrieval.samples, module.stream.labels(module.cursor.task).cpu().numpy()  # type: ignore[union-attr]
    sizes = [len(batch) for batch in module.epoch.batches]
    rows: list[np.ndarray] = []
    for new in np.split(torch.cat(module.epoch.batches).numpy(), np.cumsum(sizes)[:-1]):
        rows += [memory.first_new + new, memory.draw_rows(samples, rng)]
        if taken := module.memory.observe(new, labels[new]):
            memory.note(taken, {})
    counts = np.array([len(own) for own in rows])
    module.epoch.extra_samples += int(counts[1::2].sum())
    order = torch.from_numpy(np.concatenate(rows))
    replayed: Tensor = torch.from_numpy(np.repeat(np.arange(len(rows)) % 2 == 1, counts))
    return memory.pool.cut(order, (counts[::2] + counts[1::2]).tolist(), replayed=replayed)
