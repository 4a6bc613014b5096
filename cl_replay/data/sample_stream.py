"""A classification stream once it is set up: its samples, and the way to them."""

import json
from typing import Any

import torch
from torch import Tensor

from cl_replay.data.layout import Layout
from cl_replay.data.stream import Stream
from cl_replay.data.summary import Summary
from cl_replay.data.tasks import Samples
from cl_replay.devices import for_float64, free_bytes, send
from cl_replay.errors import require


class SampleStream(Stream):
    layout: Layout
    train: Samples
    task_ids: Tensor
    test: list[Samples]
    summary: Summary
    starts: list[int]
    train_features: Tensor | None = None
    test_features: list[Tensor] | None = None
    """A frozen backbone's, in the copy of the stream that its module holds."""
    _device = torch.device("cpu")

    def state_dict(self) -> dict[str, Any]:
        layout = self.layout
        return {"shape": layout.shape, "dtype": layout.dtype, "class names": json.dumps(layout.names)}

    def summary_text(self) -> str:
        return self.summary.text(self.layout.scenario, self.facts()["evaluated_on"])

    def warnings(self) -> list[str]:
        return list(self.summary.warnings)

    def to(self, device: torch.device) -> None:
        """Move the training set to the device, unless it would crowd out the network."""
        self._device = device
        require(
            self.train.x.dtype != torch.float64 or for_float64(device) == device,
            f"this data needs float64, which {device.type} lacks: centre it, or set trainer.accelerator to cpu",
        )
        home = device if self.train.x.nbytes < free_bytes(device) / 4 else torch.device("cpu")
        self.train = Samples(self.train.x.to(home), self.train.y.to(home))
        self.task_ids = self.task_ids.to(home)

    def inputs(self, rows: Tensor) -> Tensor:
        return send(self.train.x.index_select(0, rows), self._device)

    def rows(self, task: int, positions: Tensor) -> Tensor:
        """In `train`, for positions in a task's training set."""
        return self.starts[task] + positions

    def labels(self, task: int) -> Tensor:
        return self.train.y[self.starts[task] : self.starts[task + 1]]
