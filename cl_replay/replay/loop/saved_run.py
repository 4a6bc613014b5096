"""The file `state.pt`, which lets `fit_tasks` and `train_tasks` resume a run or add tasks to it."""

import io
import os
import pickle
import warnings
from collections.abc import Sequence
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

FORMAT = 2


class SavedRun:
    """Holds the weights, the loop's state and the random generators, as they were after the latest stage.

    Attributes:
        path: The file, or None if the run has no folder. Nothing is saved then.
        state: What the file held when this object was made. It is empty for a new run.
    """

    def __init__(self, folder: str | os.PathLike[str] | None, replay: ReplayLoop) -> None:
        self.replay = replay
        self.path = None if folder is None else Path(folder, "state.pt").expanduser()
        self.state = _read(self.path) if self.path and self.path.exists() else {}

    def require_same(self, saved: dict[str, Any], now: dict[str, Any], may_lack: bool = False) -> None:
        """Refuses any difference. With `may_lack`, it compares only the entries that both sides have."""
        for name, (old, new) in differences(saved, now).items():
            require(
                may_lack and None in (old, new),
                f"{self.path} holds a run whose {name} is {old}, not {new}. To go on from it, give the same "
                "arguments and list its tasks first. For a new run, choose another folder",
            )

    def restore(self, model: nn.Module, train_sets: Sequence[Any]) -> None:
        """Loads the saved state into the loop, the model and the global generators."""
        state, replay = self.state, self.replay
        if state["is_partial"]:
            warnings.warn(f"{self.path} is from an earlier release, so the data cannot be compared", stacklevel=5)
        begun = len(state["loop"]["plans"]) - replay.first_task
        require(begun <= len(train_sets), f"the run in {self.path} has begun {begun} tasks: list them all")
        for task, kept in enumerate(state["loop"]["samples"][replay.first_task :]):
            for position, sample in kept.items():
                if sample is None:
                    require(
                        train_sets[task] is not None,
                        f"{self.path} could not store the samples of task {task}: pass its training set again",
                    )
                    kept[position] = replay.copy_of(train_sets[task][position])
        replay.load_state_dict(state["loop"])
        replay.read_again_from(train_sets)
        try:
            model.load_state_dict(model.state_dict() | state["weights"])
        except RuntimeError as error:
            raise UsageError(f"the weights in {self.path} do not fit this model: {str(error)[:300]}") from error
        set_generator_states(state["generators"])

    def save(self, **parts: Any) -> None:
        """Writes the file, with `parts` as further entries. Call it only when no stage is half trained."""
        if self.path and is_first_process():
            loop, first = self.replay.state_dict(stage_done=True), self.replay.first_task
            loop["samples"][first:] = map(_storable, loop["samples"][first:])
            state = {"format": FORMAT, "is_partial": False, "loop": loop, "generators": generator_states()}
            with atomic_file(self.path) as file:
                torch.save(state | parts, file)


def _storable(samples: dict[int, Any]) -> dict[int, Any]:
    """The samples, or only their positions if loading them would run code, as it would for PIL images."""
    with suppress(pickle.PickleError, AttributeError, TypeError):
        torch.save(list(samples.values())[:8], content := io.BytesIO())
        torch.load(io.BytesIO(content.getvalue()), weights_only=True)
        return samples
    return dict.fromkeys(samples)


def _read(path: Path) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise UsageError(
            f"cannot resume from {path}: it is damaged, or the model's state or the initial memory holds "
            "more than tensors, numbers, strings, lists and dicts. Choose another folder"
        ) from error
    require(isinstance(state, dict) and "call" in state, f"{path} would be lost: choose another folder")
    require(state["format"] <= FORMAT, f"{path} has format {state['format']}, from a later cl_replay")
    return migrations.trainer_state(state)
