"""Taking a stage from another run that has trained the very same one.

A stage is known by a digest of all that its training reads. Only training is shared: each run still plans, chooses
its memory and evaluates for itself.
"""

import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from cl_replay import shared_work
from cl_replay.devices import device_name
from cl_replay.models.backbones import Imported
from cl_replay.setting_table import INDIRECT, names
from cl_replay.settings import describe, is_built_in
from cl_replay.training import lightning_internals
from cl_replay.training.pacing import WORK_PER_WRITE

if TYPE_CHECKING:
    from cl_replay.training.classifier import Classifier

SMALL_NETWORK = 10**6
"""In weights. A larger one's stage is shared only if it took much longer than writing it would."""


def may_share(module: "Classifier") -> bool:
    """Other people's code may keep state that we cannot see, so it must have no part in a step."""
    # A strategy, and a buffer that is filled between tasks, act only through the plan and the memory.
    involved: list[object] = [module, module.stream, module.given_backbone, module.recipe, *module.method.given]
    involved += [module.memory.buffer] * module.memory.buffer.is_online
    return (
        all(map(is_built_in, involved))
        and not (module.evaluate_every or module.trainer.world_size > 1)
        and not isinstance(module.given_backbone, Imported)
        and "." not in f"{module.recipe.optimizer}{module.recipe.scheduler}"
        and not any(name.startswith(("model.objective", "model.update", "data.")) for name in module.content)
        and module.trainer.precision != "16-mixed"  # Its loss scale goes on from stage to stage.
    )


class StageCache:
    """The place of the stage that `module` is about to train."""

    def __init__(self, module: "Classifier", folder: Path) -> None:
        self.module = module
        self.owners: dict[str, Any] = {"optimizer": module.stage_optimizer, "memory": module.memory}
        self.logged: list[tuple[dict[str, float], int]] = []
        start = time.perf_counter()
        with module.clock.paused():
            self.file = shared_work.file_for(folder, self._inputs())
            self.found = shared_work.read(self.file)
        self._costs_at_start, self._start = self._costs(), time.perf_counter()
        self._digest_seconds = self._start - start

    def save(self) -> None:
        module = self.module
        # Writing the weights takes about as long as their digest did.
        is_small = sum(each.numel() for each in module.trained_parameters()) < SMALL_NETWORK
        if not is_small and time.perf_counter() - self._start < WORK_PER_WRITE * self._digest_seconds:
            return
        with module.clock.paused():
            frozen = set(module.network.frozen_parameters())
            outcome = {name: owner.state_dict() for name, owner in self.owners.items()} | {
                "weights": {name: x for name, x in module.network.state_dict().items() if name not in frozen},
                "method": module.method.changed_by_steps(),
                "generator": torch.get_rng_state(),
                "loss": module.epoch_loss,
                "logged": self.logged,
                "costs": [now - before for now, before in zip(self._costs(), self._costs_at_start, strict=True)],
            }
            shared_work.write(self.file, outcome)

    def restore(self) -> None:
        module, found = self.module, self.found
        assert found is not None
        for name, owner in self.owners.items():
            owner.load_state_dict(found[name])
        module.network.load_state_dict(found["weights"], strict=False)
        module.method.load_changes(found["method"])
        torch.set_rng_state(found["generator"])
        samples, seconds, steps, logged_steps, flops = found["costs"]
        module.history.add_flops(flops)
        module.history.samples_trained += samples
        module.history.train_seconds += seconds
        lightning_internals.count_steps(module.trainer, steps, logged_steps)
        for values, step in found["logged"]:
            module.log_values(values, step)
        module.epoch_loss = found["loss"]

    def _inputs(self) -> list[Any]:
        module, method, settings = self.module, self.module.method, self.module.settings()
        model = {
            name: value for name, value in settings["model"]["init_args"].items() if name not in names(INDIRECT)
        }
        parts = {**method.objectives, **method.updates}
        is_first = not module.cursor.task and not module.retrieves
        is_plain = is_first and all(part.is_plain_at_first for part in parts.values())
        return [
            module.history.train_flops is None,
            [device_name(module.device), module.trainer.log_every_n_steps, bool(module.trainer.loggers)],  # type: ignore[attr-defined]
            [torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(), module.compiles],
            [model, settings["data"], settings["trainer"], module.stream.fingerprint, describe(module.layout)],
            [None if is_plain else describe(parts), describe(module.recipe), module.stage_kind, module.may_fuse()],
            [describe(module.memory.buffer), module.replay.replays] if module.retrieves else None,
            [asdict(module.cursor), module.global_step, module.planned_stage.tasks, module.stage],
            [module.learned_tasks(module.cursor.task), module.stage_positions(), module.epoch_batches()],
            [module.state_dict(), module.network.record(), [owner.state_dict() for owner in self.owners.values()]],
            [method.changed_by_steps(), method.constants() | {"readout_states": None}],
        ]

    def _costs(self) -> list[float]:
        history, logged = self.module.history, lightning_internals.logged_steps(self.module.trainer)
        return [
            history.samples_trained,
            history.train_seconds,
            self.module.global_step,
            logged,
            history.train_flops or 0,
        ]
