"""Taking a stage from another run that has trained the very same one.

A stage is known by a digest of all that its training reads. Only training is shared: each run still plans, chooses
its memory and evaluates for itself.
"""

import hashlib
import json
import pickle
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cl_replay.devices import device_name
from cl_replay.models.backbones import Imported
from cl_replay.settings import describe
from cl_replay.training import lightning_internals
from cl_replay.training.classification.stages import Stages
from cl_replay.training.continual import Epoch

# A stage reads these only through the plan, the memory and the weights, or they enter the digest in another form.
NOT_READ = (
    "replay",
    "buffer",
    "learning",
    "review",
    "objective",
    "update",
    "readout",
    "evaluate",
    "reestimate_batch_norm",
)


class Sharing(Stages):
    shared_stages: Path | None = None
    """Set it only for a trainer whose callbacks and plugins leave training alone, and which has no limit."""
    took_stage = False
    """Whether the present stage comes from another run."""
    _backbone: list[Any]
    _stage_file: Path | None = None
    _logged: list[tuple[dict[str, float], int]]

    def train_dataloader(self) -> Any:
        epoch = super().train_dataloader()
        if self.finished or self.cursor.epoch or not self._may_share():
            return epoch
        assert self.shared_stages is not None
        with self._clock.paused():
            self._stage_file = self.shared_stages / self._stage_digest()
            self._taken = _read(self._stage_file)
        self.took_stage, self._logged, self._at_start = self._taken is not None, [], self._costs()
        # Lightning's hooks still run, around one epoch with no steps.
        return Epoch(1, lambda: iter(())) if self.took_stage else epoch

    def on_train_epoch_end(self) -> None:
        if self.took_stage:
            self._batches_done = len(self._batch_sizes)
        super().on_train_epoch_end()

    def _log(self, values: dict[str, float], step: int | None = None) -> None:
        if self._stage_file is not None:
            self._logged.append((values, step or self.global_step))
        super()._log(values, step)

    def _close_epoch(self) -> None:
        if self.took_stage:
            self._take()
            return
        super()._close_epoch()
        if self._stage_file is not None and self.cursor.epoch + 1 == self.stage_epochs:
            with self._clock.paused():
                _write(self._stage_file, self._outcome())
            self._stage_file = None

    def _may_share(self) -> bool:
        """Other people's code may keep state that we cannot see, so it must have no part in a step."""
        if self.shared_stages is None or self.evaluate_every or self.trainer.world_size > 1:
            return False
        method, buffer = self.method, self.memory.buffer
        in_steps = [self, self.stream, self._backbone[0], self.recipe, *method.objectives.values()]
        in_steps += [*method.updates.values(), *([method.retrieval] if method.retrieval else [])]
        if buffer.is_online:
            in_steps += [buffer, *method.recorders["on_store"].values()]
        return (
            all(type(each).__module__.startswith("cl_replay.") for each in in_steps)
            and not isinstance(self._backbone[0], Imported)
            and "." not in f"{self.recipe.optimizer}{self.recipe.scheduler}"
            and not any(name.startswith(("model.objective", "model.update")) for name in self.content)
            and self.trainer.precision != "16-mixed"  # Its loss scale goes on from stage to stage.
        )

    def _stage_digest(self) -> str:
        method, settings = self.method, self.settings()
        model = {name: value for name, value in settings["model"]["init_args"].items() if name not in NOT_READ}
        parts = {**method.objectives, **method.updates}
        is_plain = not self.cursor.task and not self._retrieves and all(p.is_plain_at_first for p in parts.values())
        constants = {name: value for name, value in method.constants().items() if name != "readout_states"}
        read = [
            [_code(), device_name(self.device), self.trainer.log_every_n_steps, bool(self.trainer.loggers)],  # type: ignore[attr-defined]
            [self.compiles, model, settings["data"], settings["trainer"], self.stream.fingerprint],
            [None if is_plain else describe(parts), describe(self.recipe), self.stage_kind, self.may_fuse()],
            [describe(self.memory.buffer), self.replay.replays] if self._retrieves else None,
            [asdict(self.cursor), self.global_step, self.planned_stage.tasks, self.stage],
            [self.learned_tasks(self.cursor.task), self.stage_positions(), self._batch_sizes],
            [self.state_dict(), self._stage_optimizer.state_dict(), self.memory.state_dict()],
            [constants, {key: state for key, state in method.state_dict()["states"].items() if state}],
        ]
        digest = hashlib.sha256()
        for piece in _pieces(read):
            digest.update(piece)
        return digest.hexdigest()

    def _costs(self) -> list[float]:
        history, logged = self.history, lightning_internals.logged_steps(self.trainer)
        return [history.samples_trained, history.train_seconds, self.global_step, logged]

    def _outcome(self) -> dict[str, Any]:
        frozen = {name for name, parameter in self.named_parameters() if not parameter.requires_grad}
        return {
            "weights": {name: value for name, value in self.state_dict().items() if name not in frozen},
            "optimizer": self._stage_optimizer.optimizer.state_dict() if self.recipe.keep_optimizer_state else None,
            "states": {key: step.state for key, step in self._steps.by_part.items() if step.state},
            "slot_columns": self.method.slot_columns,
            "memory": self.memory.state_dict(),
            "generator": torch.get_rng_state(),
            "loss": self.epoch_loss,
            "logged": self._logged,
            "costs": [now - before for now, before in zip(self._costs(), self._at_start, strict=True)],
        }

    def _take(self) -> None:
        taken, self._taken, self._stage_file, self.took_stage = self._taken, None, None, False
        assert taken is not None
        self.load_state_dict(taken["weights"], strict=False)
        if taken["optimizer"] is not None:
            self._stage_optimizer.optimizer.load_state_dict(taken["optimizer"])
        self.method.states.update(taken["states"])
        self.method.slot_columns = taken["slot_columns"]
        self.memory.load_state_dict(taken["memory"])
        torch.set_rng_state(taken["generator"])
        samples, seconds, steps, logged_steps = taken["costs"]
        self.history.samples_trained += samples
        self.history.train_seconds += seconds
        lightning_internals.count_steps(self.trainer, steps, logged_steps)
        for values, step in taken["logged"]:
            self._log(values, step)
        self.epoch_loss, self.cursor.epoch = taken["loss"], self.stage_epochs - 1


def _read(file: Path) -> dict[str, Any] | None:
    try:
        return torch.load(file, "cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        return None


def _write(file: Path, outcome: dict[str, Any]) -> None:
    """A full disk only means that the other runs train the stage too."""
    partial = file.with_suffix(f".{uuid.uuid4().hex}")  # Another run may be writing the same stage.
    with suppress(OSError, RuntimeError):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.save(outcome, partial)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{list(value.shape)}".encode()
        if value.numel():
            yield value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data
    elif isinstance(value, dict | list | tuple):
        yield b"["
        for item in value.items() if isinstance(value, dict) else value:
            yield from _pieces(item)
        yield b"]"
    else:
        yield f"{json.dumps(value)},".encode()


@cache
def _code() -> str:
    """A folder may outlast an upgrade, or an edit of this package."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[2].rglob("*.py")))
    return f"{hashlib.sha256(sources).hexdigest()} {torch.__version__} {torch.backends.cpu.get_cpu_capability()}"
