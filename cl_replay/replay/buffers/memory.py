"""What a buffer has chosen so far."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cl_replay.errors import require
from cl_replay.replay.buffers.base import Buffer, Offer
from cl_replay.replay.similarity import Probe
from cl_replay.seeding import generator

MANY_TASKS = 20
"""Past this the positions are saved as one tensor, since saving each would slow every checkpoint."""


class Memory:
    """The positions that a buffer has kept of each finished task."""

    def __init__(self, buffer: Buffer, seed: int) -> None:
        self.buffer = buffer
        self.seed = seed
        self.kept: list[Tensor] = []
        self.seen = 0

    @property
    def sizes(self) -> list[int]:
        return [len(positions) for positions in self.kept]

    def add_task(
        self, labels: Tensor, probe: Probe = Probe(), old_labels: Callable[[int], Tensor] | None = None
    ) -> None:
        """Without `old_labels`, which gives the classes of an old task's kept samples, all are of class 0."""
        new = len(self.kept)

        def labels_of(task: int) -> Tensor:
            if task == new:
                return labels.cpu()
            return old_labels(task).cpu() if old_labels else torch.zeros_like(self.kept[task])

        offer = Offer(list(self.kept), self.seen, labels_of, probe, generator(self.seed, "buffer", new))
        self.kept = self._checked(self.buffer.choose(offer), [*self.kept, torch.arange(len(labels))])
        self.seen += len(labels)

    def state_dict(self) -> dict[str, Any]:
        if len(self.kept) > MANY_TASKS:
            return {"kept": torch.cat(self.kept), "sizes": self.sizes, "seen": self.seen}
        return {"kept": [positions.clone() for positions in self.kept], "seen": self.seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        kept = state["kept"].split(state["sizes"]) if "sizes" in state else state["kept"]
        self.kept = [positions.to("cpu", copy=True) for positions in kept]
        self.seen = state["seen"]

    def _checked(self, chosen: list[Tensor], offered: list[Tensor]) -> list[Tensor]:
        who = f"the buffer {type(self.buffer).__name__} at task {len(offered) - 1}"
        require(
            isinstance(chosen, list | tuple) and len(chosen) == len(offered),
            f"{who} must return a list with the positions of each task so far, such as [*offer.kept, new]",
        )
        checked = []
        for task, (positions, allowed) in enumerate(zip(chosen, offered, strict=True)):
            if positions is not allowed:
                positions = torch.as_tensor(positions).cpu()
                whole = positions.ndim == 1 and (
                    not len(positions) or positions.dtype in (torch.int64, torch.int32)
                )
                require(
                    whole and set(positions.tolist()) <= set(allowed.tolist()),
                    f"{who} must choose among the positions on offer, and for task {task} it did not",
                )
            checked.append(positions.long())
        return checked
