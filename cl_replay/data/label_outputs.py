"""Outputs that are numbered by a benchmark's labels."""

import copy
from dataclasses import replace
from itertools import chain
from typing import Any

from cl_replay.data.task_stream import TaskStream


def with_labels_as_outputs(stream: TaskStream) -> TaskStream:
    """A benchmark's stream for a model that, as in Avalanche, has the output `c` for the class `c`."""
    layout, relabelled = stream.layout, copy.copy(stream)
    label_of: dict[int, Any] = dict(zip(chain(*layout.outputs), chain(*layout.classes), strict=True))
    labels: Any = layout.classes
    if [[label_of[unit] for unit in row] for row in layout.outputs] != labels:
        return stream  # The domain scenario was asked for, to put different labels on one output.
    scenario = layout.scenario
    if stream.scenario is None and scenario == "task":
        # Such a model takes no task label, so none may help it.
        scenario = "class" if len(set(label_of.values())) == len(label_of) else "domain"
    table = [label_of[unit] for unit in range(len(label_of))]
    relabelled.train = stream.train.relabelled(table)
    relabelled.test = [test.relabelled(table) for test in stream.test]
    relabelled.layout = replace(layout, outputs=labels, scenario=scenario)
    return relabelled
