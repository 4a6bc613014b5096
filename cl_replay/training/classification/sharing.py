"""Taking a stage from another run that has trained the very same one.

A stage is known by a digest of all that its training reads. Only training is shared: each run still plans, chooses
its memory and evaluates for itself.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from cl_replay import shared_work
from cl_replay.devices import device_name
from cl_replay.models.backbones import Imported
from cl_replay.settings import describe, is_built_in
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
            self._stage_file = shared_work.file_for(self.shared_stages, self._stage_inputs())
            self._taken = shared_work.read(self._stage_file)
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
                shared_work.write(self._stage_file, self._outcome())
            self._stage_file = None

    def _may_share(self) -> bool:
        """Other people's code may keep state that we cannot see, so it must have no part in a step."""
        if self.shared_stages is None or self.evaluate_every or self.trainer.world_size > 1:
            return False
        buffer = self.memory.buffer
        # A strategy and a buffer that is filled between tasks act only through the plan and the memory.
        involved = [self, self.stream, self._backbone[0], self.recipe, *self.method.given]
        return (
            all(map(is_built_in, [*involved, buffer] if buffer.is_online else involved))
            and not isinstance(self._backbone[0], Imported)
            and "." not in f"{self.recipe.optimizer}{self.recipe.scheduler}"
            and not any(name.startswith(("model.objective", "model.update")) for name in self.content)
            and self.trainer.precision != "16-mixed"  # Its loss scale goes on from stage to stage.
        )

    def _stage_inputs(self) -> list[Any]:
        method, settings = self.method, self.settings()
        model = {name: value for name, value in settings["model"]["init_args"].items() if name not in NOT_READ}
        parts = {**method.objectives, **method.updates}
        is_plain = not self.cursor.task and not self._retrieves and all(p.is_plain_at_first for p in parts.values())
        constants = {name: value for name, value in method.constants().items() if name != "readout_states"}
        return [
            [device_name(self.device), self.trainer.log_every_n_steps, bool(self.trainer.loggers)],  # type: ignore[attr-defined]
            [torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()],
            [self._layout_text, getattr(self.network.backbone, "blueprint", None), self.fixed_parameters()],
            [self.compiles, model, settings["data"], settings["trainer"], self.stream.fingerprint],
            [None if is_plain else describe(parts), describe(self.recipe), self.stage_kind, self.may_fuse()],
            [describe(self.memory.buffer), self.replay.replays] if self._retrieves else None,
            [asdict(self.cursor), self.global_step, self.planned_stage.tasks, self.stage],
            [self.learned_tasks(self.cursor.task), self.stage_positions(), self._batch_sizes],
            [self.state_dict(), self._stage_optimizer.state_dict(), self.memory.state_dict()],
            [constants, {key: state for key, state in method.state_dict()["states"].items() if state}],
        ]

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
