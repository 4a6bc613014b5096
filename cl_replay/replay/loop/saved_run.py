"""What lets `fit_tasks` and `train_tasks` go on after a kill."""

import pickle
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from cl_replay import migrations
from cl_replay.common.files import atomic_file
from cl_replay.common.hashing import checksum, sha256
from cl_replay.common.seeding import seeded
from cl_replay.errors import UsageError, require
from cl_replay.replay.loop.replay_loop import ReplayLoop
from cl_replay.replay.loop.scorecard import Scorecard
from cl_replay.results.file import RESULTS
from cl_replay.settings.content import UNKNOWN, values_of
from cl_replay.settings.description import describe, differences

STATE, FORMAT = "state.pt", 1
LOOKED_AT = 16


def data_digest(sets: Sequence[Any]) -> str:
    """Of each set's length and of a few evenly spread samples, since a set may be too large to read."""
    texts, states = [], (random.getstate(), np.random.get_state())
    with seeded(0, "digest"):
        random.seed(0)
        np.random.seed(0)
        for data in sets:
            samples = [data[row] for row in range(0, len(data), len(data) // LOOKED_AT + 1)]
            samples = apply_to_collection(samples, (Tensor, np.ndarray), checksum, allow_frozen=True)
            texts.append(repr([len(data), values_of(samples)]).encode())
    random.setstate(states[0])
    np.random.set_state(states[1])
    return sha256(texts)[:10]


class SavedRun:
    """The weights, the loop and the generators after each stage. Kept samples are read from their sets again.

    Args:
        call: All that must be the same for a call to go on from the file.
    """

    def __init__(self, folder: Any, replay: ReplayLoop, model: nn.Module, call: dict[str, Any]) -> None:
        self.path = None if folder is None else Path(folder).expanduser() / STATE
        self.replay, self.model, self.call = replay, model, describe(call | {"seed": replay.memory.seed})
        self.left_out: set[str] = set()
        """The names of the weights that never change."""

    def restore(self, train_sets: Sequence[Any]) -> dict[str, Any]:
        """Returns what `save` was given, which is empty for a new run."""
        if not (self.path and self.path.exists()):
            return {}
        state = self._read(self.path)
        require(state["format"] <= FORMAT, f"{self.path} has format {state['format']}, from a later cl_replay")
        for name, (old, new) in differences(migrations.trainer_state(state)["call"], self.call).items():
            require(
                old == UNKNOWN,
                f"{self.path.parent} holds a run whose {name} is {old}, not {new}: choose another folder",
            )
        first, samples = self.replay.first_task, state["loop"]["samples"]
        for kept, data in zip(samples[first:], train_sets, strict=False):
            kept |= {position: self.replay.copy_of(data[position]) for position in kept}
        self.replay.load_state_dict(state["loop"])
        try:
            own = {name: x for name, x in self.model.state_dict().items() if name in self.left_out}
            self.model.load_state_dict(own | state["weights"])
        except RuntimeError as error:
            raise UsageError(f"the weights in {self.path} do not fit this model: {str(error)[:300]}") from error
        python, (kind, keys, *rest), cpu, gpus = state["generators"]
        random.setstate(python)
        np.random.set_state((kind, np.array(keys), *rest))  # type: ignore[arg-type]
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(gpus[: torch.cuda.device_count()])
        return state["extra"]

    def scorecard(self, num_tasks: int, **arguments: Any) -> Scorecard:
        """After a resume it rewrites the results, which may be a row ahead of the state."""
        folder = self.path and self.path.parent
        card = Scorecard(self.replay, num_tasks, None if self.replay.is_restored else folder, **arguments)
        card.path = folder and folder / RESULTS
        return card

    def save(self, **extra: Any) -> None:
        """Inside the loop over stages, once one is trained; or after it."""
        if not self.path:
            return
        loop, first = self.replay.state_dict(stage_done=True), self.replay.first_task
        loop["samples"][first:] = map(dict.fromkeys, loop["samples"][first:])
        kind, keys, *rest = np.random.get_state()
        gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        state = {
            "format": FORMAT,
            "call": self.call,
            "loop": loop,
            "weights": {name: x for name, x in self.model.state_dict().items() if name not in self.left_out},
            "generators": [random.getstate(), [kind, keys.tolist(), *rest], torch.get_rng_state(), gpus],  # type: ignore[attr-defined]
            "extra": extra,
        }
        with atomic_file(self.path) as file:
            torch.save(state, file)

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise UsageError(
                f"cannot go on from {path}: it is damaged, or the model's state or the initial memory holds "
                "more than tensors, numbers, texts, lists and dicts. Choose another folder"
            ) from error
        require(
            isinstance(state, dict) and "call" in state,
            f"{path} would be lost: choose another folder",
        )
        return state
