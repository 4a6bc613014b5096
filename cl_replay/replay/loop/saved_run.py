"""`state.pt`, from which `fit_tasks` and `train_tasks` go on: after a kill, or with further tasks."""

import io
import pickle
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cl_replay import migrations
from cl_replay.common.files import atomic_file
from cl_replay.common.seeding import generator_states, set_generator_states
from cl_replay.errors import UsageError, require
from cl_replay.replay.loop.processes import is_first_process
from cl_replay.replay.loop.replay_loop import ReplayLoop
from cl_replay.settings.description import differences

STATE, FORMAT = "state.pt", 2


class SavedRun:
    """The weights, the loop with its kept samples, and the generators, as they were after the latest stage."""

    def __init__(self, folder: Path, replay: ReplayLoop) -> None:
        self.path, self.replay = folder / STATE, replay
        self.state = _read(self.path) if self.path.exists() else {}

    def require_same(self, part: str, now: dict[str, Any], may_lack: bool = False) -> None:
        """With `may_lack`, only the entries that both have are compared."""
        for name, (old, new) in differences(self.state[part], now).items():
            require(
                (may_lack or self.state["is_partial"]) and None in (old, new),
                f"{self.path.parent} holds a run whose {name} is {old}, not {new}: choose another folder",
            )

    def restore(self, model: nn.Module, train_sets: Any, build: Callable[[], None]) -> None:
        """`build` has the model make any layers that it makes only as training starts."""
        state, replay = self.state, self.replay
        if state["is_partial"]:
            warnings.warn(f"{self.path} is from an earlier release, so the data cannot be compared", stacklevel=4)
        begun = len(state["loop"]["plans"]) - replay.first_task
        require(begun <= len(train_sets), f"{self.path.parent} has begun {begun} tasks: list them all")
        for task, kept in enumerate(state["loop"]["samples"][replay.first_task :]):
            for position in (position for position, sample in kept.items() if sample is None):
                require(
                    train_sets[task] is not None, f"{self.path} could not hold task {task}'s samples: give its set"
                )
                kept[position] = replay.copy_of(train_sets[task][position])
        replay.load_state_dict(state["loop"])
        replay.read_again_from(train_sets)
        if state["weights"].keys() - model.state_dict().keys():
            build()
        try:
            model.load_state_dict(model.state_dict() | state["weights"])
        except RuntimeError as error:
            raise UsageError(f"the weights in {self.path} do not fit this model: {str(error)[:300]}") from error
        set_generator_states(state["generators"])

    def save(self, **parts: Any) -> None:
        """Inside the loop over stages, once one is trained; or after it."""
        if not is_first_process():
            return
        loop, first = self.replay.state_dict(stage_done=True), self.replay.first_task
        loop["samples"][first:] = [
            own if _can_store(own) else dict.fromkeys(own) for own in loop["samples"][first:]
        ]
        state = {"format": FORMAT, "is_partial": False, "loop": loop, "generators": generator_states(), **parts}
        with atomic_file(self.path) as file:
            torch.save(state, file)


def _can_store(samples: dict[int, Any]) -> bool:
    """Whether they would load without running code. Others, such as pictures, are read from their set again."""
    with suppress(pickle.PickleError, AttributeError, TypeError):
        torch.save(list(samples.values())[:8], content := io.BytesIO())
        torch.load(io.BytesIO(content.getvalue()), weights_only=True)
        return True
    return False


def _read(path: Path) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise UsageError(
            f"cannot go on from {path}: it is damaged, or the model's state or the initial memory holds "
            "more than tensors, numbers, texts, lists and dicts. Choose another folder"
        ) from error
    require(isinstance(state, dict) and "call" in state, f"{path} would be lost: choose another folder")
    require(state["format"] <= FORMAT, f"{path} has format {state['format']}, from a later cl_replay")
    return migrations.trainer_state(state)
