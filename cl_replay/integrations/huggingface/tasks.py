"""`train_tasks`: a new `Trainer` for each stage, around one model."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cl_replay.common.devices import device_name
from cl_replay.common.files import write_json
from cl_replay.common.hashing import checksum
from cl_replay.common.seeding import derive_seed, isolated
from cl_replay.errors import require
from cl_replay.integrations.huggingface.measuring import Rows, TrainerProbe, trainers_metrics
from cl_replay.integrations.huggingface.methods import Methods
from cl_replay.integrations.huggingface.settings import adapters, changed_arguments
from cl_replay.integrations.huggingface.trainers import Trainers, release
from cl_replay.replay.loop.processes import is_first_process
from cl_replay.replay.loop.replay_loop import ReplayLoop
from cl_replay.replay.loop.scorecard import Scorecard
from cl_replay.replay.loop.stage import Stage
from cl_replay.replay.loop.task_sequence import Directions, Keys, TaskSequence, code_digest
from cl_replay.replay.objectives import EWC, Distillation
from cl_replay.replay.updates import WeightAverage

CHECKPOINT = "stage-checkpoint.json"
DEFAULT_SEED = 42
"""That of `TrainingArguments`."""
FIXED_STEPS = "With max_steps, a review takes that many steps whatever memory_share is: set it by stage.is_review."


def train_tasks(
    trainer: Callable[[Any], Any],
    replay: ReplayLoop,
    train_sets: Sequence[Any],
    test_sets: Sequence[Any],
    folder: str | os.PathLike[str] | None = None,
    watch: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    evaluated_on: Any = "test",
    *,
    measure: Keys = "loss",
    higher_is_better: Directions = None,
    objective: Distillation | EWC | Sequence[Distillation | EWC] | None = None,
    update: WeightAverage | None = None,
) -> Scorecard:
    """Trains one model on each task in turn, and measures it on every task before the first and after each.

    Args:
        trainer: Makes a new `Trainer` of that model, with its argument as `train_dataset`. That has `is_review`.
        replay: The strategy, the buffer and the seed.
        train_sets: A data set for each task. That of a task which the folder has finished may be None.
        test_sets: A data set for each task.
        folder: For `results.json` and the state. A call goes on from it, after a kill or with further tasks.
        watch: Further sets to measure, by name, such as text of the kind that the model knew.
        settings: Recorded beside the trainer's arguments, to tell runs apart.
        evaluated_on: `test` or `validation`: what `test_sets` are.
        measure: `loss`, a key of the trainer's metrics such as `accuracy`, or a list of them.
        higher_is_better: For a measure whose name does not say it, or a dict for several.
        objective: `Distillation`, `EWC` or both, added to the trainer's loss from the second task on.
        update: A `WeightAverage`, whose weights are measured, and are left in the model at the end.
    """
    require(isinstance(watch, Mapping | None), "watch takes its sets by name, such as {'english': rows}")
    sequence = _Sequence(replay, {"train_sets": train_sets, "test_sets": test_sets}, watch or {}, folder, measure)
    require(
        not replay.memory.buffer.is_online, "a Trainer makes its own batches, so it cannot fill an online buffer"
    )
    require(
        not (replay.with_task or replay.collate or replay.with_replayed),
        "the Trainer's data_collator makes the batches: leave out with_task, with_replayed, record and collate",
    )
    first, recorded = sequence.start(Trainers(trainer), Methods(objective, update, sequence.extra))
    recorded |= settings or {}
    code = code_digest(first, first.data_collator, first.compute_loss_func, first.compute_metrics)
    frozen = {f"frozen weights {name}": checksum(x)[:10] for name, x in sequence.frozen().items() if folder}
    layers = checksum(repr(sequence.model))[:10]  # With their options, such as the rate of dropout.
    sequence.own, call = recorded, recorded | {"code": code, "layers": layers, "evaluated_on": evaluated_on}
    card = sequence.run(call, frozen, higher_is_better, evaluated_on=evaluated_on)
    sequence.model.load_state_dict(sequence.methods.evaluation_weights(), strict=False)
    return card


class _Sequence(TaskSequence):
    measures_ahead = True

    def start(self, trainers: Trainers, methods: Methods) -> tuple[Any, dict[str, Any]]:
        """Tries a trainer on every set. Returns the first of them, and the settings to record."""
        self.trainers, self.methods, replay = trainers, methods, self.replay
        whole = Stage({replay.first_task: self.test_sets[0]}, False)
        first = self.latest = trainers.of(whole)
        self.model, self.trained = first.model, set(self.state.get("weights", ()))
        self._settle_seed(first.args.seed)
        self.callbacks = sorted(
            type(each).__name__ for each in first.callback_handler.callbacks if _may_train(each)
        )
        name = getattr(getattr(self.model, "config", None), "name_or_path", "") or type(self.model).__name__
        count = sum(x.numel() for x in self.model.parameters() if x.requires_grad)
        recorded = {"model": f"{name} with {count:,} trained weights", **adapters(self.model)}
        recorded |= {"learning": changed_arguments(first.args), **methods.settings}
        if replay.learner.strategy.replays:
            recorded["review"] = changed_arguments(trainers.of(replace(whole, is_review=True)).args)
            if replay.memory_share and "max_steps" in recorded["review"]:
                warnings.warn(FIXED_STEPS, stacklevel=3)
        self._try_stages()
        self.rows = {id(data): Rows(trainers, data) for data in (*self.test_sets, *self.watch.values())}
        if replay.loss is None:
            replay.make_probe = lambda at_hand: TrainerProbe(trainers, at_hand, replay.transform)
        return first, recorded

    def _settle_seed(self, given: int) -> None:
        memory = self.replay.memory
        if self.replay.follows_global_seed:
            memory.seed, self.replay.follows_global_seed = given, False
        require(
            given in (DEFAULT_SEED, memory.seed) or self.extra.get("shares_seed"),
            f"the Trainer's seed is {given}, and the loop's {memory.seed}: pass both the same",
        )

    def _try_stages(self) -> None:
        """So that sets which cannot be replayed together are refused before any training."""
        replay, few = self.replay, {}
        if "initial_memory" in self.sets:
            few[0] = [replay.initial_memory[0]]
        for task, data in enumerate(self.train_sets, replay.first_task):
            if data is not None:
                stage = Stage({task: data} | few, False, transform=replay.transform)
                self.trainers.try_on(stage, bool(replay.memory_share and replay.learner.strategy.replays))
                few |= {task: [data[0]]} if replay.learner.strategy.replays else {}

    def train(self, stage: Stage) -> None:
        from transformers import set_seed

        trainer = self.latest = self.trainers.of(stage, bool(stage.draws))
        (task, number), seed = self.replay.position, self.replay.memory.seed
        if not self.extra.get("shares_seed"):
            trainer.args.output_dir = str(Path(trainer.args.output_dir, f"task-{task}-stage-{number}"))
            # The first stage has the run's seed, so that it is the user's trainer as it would run alone.
            if (
                seed := derive_seed(seed, "stage", task, number) % 2**32 if task or number else seed
            ) != trainer.args.seed:
                set_seed(seed)
                trainer.args.seed = seed
        self.trained |= {name for name, x in self.model.named_parameters(remove_duplicate=False) if x.requires_grad}
        self.methods.attach(trainer)
        # A trainer's checkpoint does not hold the average of the weights.
        note = self.saved.path.with_name(CHECKPOINT) if self.saved and not self.methods.average else None
        try:
            _train(trainer, stage, note, [task, number])
        finally:
            release(trainer)
        self.extra["samples_trained"] = self.extra.get("samples_trained", 0) + round(
            len(stage) * trainer.state.epoch
        )

    def finish_task(self, data: Any) -> None:
        if self.methods.penalties and self.replay.plans[-1].trains:
            with isolated(derive_seed(self.replay.memory.seed, "after task", self.replay.task) % 2**32):
                self.methods.finish_task(Rows(self.trainers, data))

    def measure(self, data: Any, task: int) -> dict[str, float]:
        with self.methods.evaluating(self.model):
            found = trainers_metrics(self.trainers, data) if self.keys != ["loss"] else {}
            return found | {"loss": self.rows[id(data)].loss()} if "loss" in self.keys else found

    def log(self, values: dict[str, float]) -> None:
        self.latest.log({f"test_{key}": value for key, value in values.items()})

    def frozen(self) -> dict[str, Any]:
        """The weights that are not saved, and so must come again."""
        parameters = self.model.named_parameters(remove_duplicate=False)
        return {name: x for name, x in parameters if not x.requires_grad and name not in self.trained}

    def weights(self) -> dict[str, Any]:
        frozen = self.frozen()
        return {name: x for name, x in self.model.state_dict().items() if name not in frozen}

    def facts(self) -> dict[str, Any]:
        args = self.latest.args
        self.card.settings = {"own": self.own}
        return {
            "samples_trained": self.extra.get("samples_trained", 0),
            "parameters": sum(x.numel() for x in self.model.parameters()),
            "device": args.device.type,
            "device_name": device_name(args.device),
            "processes": args.world_size,
        }


def _may_train(callback: Any) -> bool:
    """Whether it may change training. Those that only show or log cannot."""
    kind = type(callback)
    return not (kind.__module__.startswith("transformers.") and kind.__name__ != "EarlyStoppingCallback")


def _train(trainer: Any, stage: Stage, note: Path | None, position: list[int]) -> None:
    """`note` is where the latest of the trainer's own checkpoints in this stage is named."""
    from transformers import TrainerCallback

    def stamp(checkpoint: str) -> dict[str, Any]:
        file = Path(checkpoint, "trainer_state.json")
        return {
            "format": 1,
            "stage": position,
            "path": checkpoint,
            "time": file.exists() and file.stat().st_mtime_ns,
        }

    class Hooks(TrainerCallback):
        def on_epoch_begin(self, args: Any, state: Any, *others: Any, **named: Any) -> None:
            if stage.draws:
                trainer.train_dataset.set_epoch(int(state.epoch or 0))

        def on_save(self, args: Any, state: Any, *others: Any, **named: Any) -> None:
            # Without the optimizer, a stage would go on differently.
            if note and is_first_process() and not args.save_only_model:
                write_json(note, stamp(str(Path(args.output_dir, f"checkpoint-{state.global_step}").absolute())))

    found = json.loads(note.read_bytes()) if note and note.exists() else {"path": ""}
    trainer.add_callback(Hooks())
    is_there = found == stamp(found["path"]) and found["time"]
    trainer.train(resume_from_checkpoint=found["path"] if is_there else None)
