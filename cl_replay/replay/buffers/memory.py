"""What a buffer has chosen so far."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.common.seeding import generator
from cl_replay.errors import require
from cl_replay.replay.buffers.base import Buffer, Offer
from cl_replay.replay.buffers.slots import Slots
from cl_replay.replay.parts.access import Step
from cl_replay.replay.similarity import Probe


class Memory:
    """Holds the positions that a buffer has kept of each finished task, and checks the buffer's choices."""

    def __init__(self, buffer: Buffer, seed: int) -> None:
        self.buffer = buffer
        self.seed = seed
        self.kept: list[Tensor] = []
        self.seen = 0
        self.slots = Slots() if buffer.is_online else None

    @property
    def sizes(self) -> list[int]:
        return list(map(Tensor.numel, self.kept))

    def add_task(
        self, labels: Tensor, probe: Probe = Probe(), old_labels: Callable[[int], Tensor] | None = None
    ) -> None:
        """Offers a new task, whose samples have these `labels`, to the buffer.

        `old_labels` gives the classes of an old task's kept samples. Without it, they all count as class 0.
        """
        new = len(self.kept)
        if self.slots is not None:
            self._finish_observing(self.slots, labels.cpu())
            return

        def labels_of(task: int) -> Tensor:
            if task == new:
                return labels.cpu()
            return old_labels(task).cpu() if old_labels else torch.zeros_like(self.kept[task])

        offer = Offer(list(self.kept), self.seen, labels_of, probe, generator(self.seed, "buffer", new))
        self.kept = self._checked(self.buffer.choose(offer), [*self.kept, torch.arange(len(labels))])
        self.seen += len(labels)

    def observe(
        self, positions: Tensor | np.ndarray, labels: Tensor | np.ndarray, step: Step | None = None
    ) -> dict[int, int]:
        """Offers samples of the current task to an online buffer.

        Returns a dict from each slot that changed to the row of `positions` that it now holds.
        """
        slots: Any = self.slots
        buffer: Any = self.buffer
        classes = np.asarray(labels)
        if step is None:
            places = np.asarray(buffer.observe(slots, classes, generator(self.seed, "observe", slots.seen)))
        else:
            places = np.asarray(buffer.observe_step(slots, step))
        filled = len(slots) + len(set(places[places >= len(slots)]))
        require(
            places.shape == classes.shape and places.max(initial=-1) < filled <= buffer.capacity,
            f"{type(buffer).__name__}.observe must give each sample -1, a filled slot, or the next empty one",
        )
        return slots.fill(places, len(self.kept), np.asarray(positions), classes)

    def drop(self, removed: list[Tensor]) -> None:
        """Forgets these positions of each task."""
        self.kept = [kept[~torch.isin(kept, gone)] for kept, gone in zip(self.kept, removed, strict=True)]
        if (slots := self.slots) is not None:
            for task, gone in enumerate(removed):
                slots.held = slots.held[:, (slots.tasks != task) | ~np.isin(slots.positions, gone.numpy())]

    def follow_slots(self) -> None:
        """Removes from `kept` the samples of finished tasks that an online buffer has since dropped."""
        if self.slots is not None:
            self.kept = [self.slots.kept(task) for task in range(len(self.kept))]

    def _finish_observing(self, slots: Slots, labels: Tensor) -> None:
        """Ends a task. Samples that no step has offered, as happens in GDumb, are offered now in a random order."""
        order = torch.randperm(len(labels), generator=generator(self.seed, "buffer", len(self.kept)))
        if len(rest := slots.not_offered(order)):
            self.observe(rest, labels[rest])
        slots.offered, self.seen = [], slots.seen
        self.kept = [slots.kept(task) for task in range(len(self.kept) + 1)]

    def state_dict(self) -> dict[str, Any]:
        state = {"seen": self.seen, "kept": [positions.clone() for positions in self.kept]}
        return state if self.slots is None else state | {"slots": self.slots.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.slots is not None:
            require("slots" in state, "this state is not from an online buffer")
            self.slots.load_state_dict(state["slots"])
        self.kept = [positions.to("cpu", copy=True) for positions in state["kept"]]
        self.seen = state["seen"]

    def _checked(self, chosen: list[Tensor], offered: list[Tensor]) -> list[Tensor]:
        who = f"the buffer {type(self.buffer).__name__} at task {len(offered) - 1}"
        require(
            isinstance(chosen, list | tuple) and len(chosen) == len(offered),
            f"{who} must return a list with the positions of each task so far, such as [*offer.kept, new]",
        )
        checked = []
        for task, (positions, allowed) in enumerate(zip(chosen, offered, strict=True)):
            positions = torch.as_tensor(positions).cpu()
            whole = not positions.numel() or positions.dtype in (torch.int64, torch.int32)
            require(
                positions is allowed or (positions.ndim == 1 and whole and torch.isin(positions, allowed).all()),
                f"{who} must choose among the positions on offer, and for task {task} it did not",
            )
            checked.append(positions.long())
        return checked
