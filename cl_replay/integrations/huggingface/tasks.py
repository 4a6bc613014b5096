"""`train_tasks`: a new `Trainer` for each stage, around one model."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cl_replay.common.files import write_json
from cl_replay.common.hashing import checksum
from cl_replay.common.seeding import derive_seed, isolated
from cl_replay.errors import UsageError, require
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
from cl_replay.replay.similarity.probe import using_weights
from cl_replay.replay.updates import WeightAverage

CHECKPOINT = "stage-checkpoint.json"
DEFAULT_SEED = 42
"""The default seed of `TrainingArguments`."""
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
    """Trains a model on each task in turn with Hugging Face's `Trainer`, and replays earlier tasks.

    The model is trained in place. It is measured on every test set before the first task and after each task.

    Args:
        trainer: A function that takes a stage and returns a new `Trainer`, with that stage as its `train_dataset`.
            Every trainer must have the same model. The stage has the attributes `is_review`, `tasks` and
            `new_rows`. The function is also called before any training, to check and prepare every data set.
        replay: A new `ReplayLoop`, which holds the strategy, the buffer and the seed.
        train_sets: A training set for each task. It may be None for a task that `folder` has already finished.
        test_sets: A test set for each task.
        folder: Where to write `results.json` and `state.pt`. A later call with the same folder resumes the run,
            or adds further tasks to it.
        watch: Further sets to measure, by name, such as text of the kind that the model was pretrained on.
        settings: Anything else that affects the result. It is recorded beside the trainer's arguments, so that
            reports can tell runs apart.
        evaluated_on: Whether `test_sets` hold `test` or `validation` data.
        measure: What to record: `loss`, a key of the trainer's metrics such as `accuracy`, or a list of these.
        higher_is_better: Whether a higher score is better, for a measure whose name does not say so. For several
            measures, give a dict by name.
        objective: `Distillation`, `EWC` or a list of both. They are added to the trainer's loss from the second
            task on.
        update: A `WeightAverage`. The averaged weights are measured, and are left in the model at the end.

    Returns:
        The run's `Scorecard`.

    Example:
        ```python
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

        from cl_replay import Concurrent, ReplayLoop
        from cl_replay.integrations import train_tasks
        from cl_replay.replay import TaskBalanced

        model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
        args = TrainingArguments("out", learning_rate=0.01, save_strategy="no", report_to="none", seed=0)
        tasks = [[{"input_ids": text, "labels": text}] * 16 for text in ([1, 2, 3], [4, 5, 6])]
        replay = ReplayLoop(Concurrent(), TaskBalanced(8), seed=0)
        card = train_tasks(lambda stage: Trainer(model, args, train_dataset=stage), replay, tasks, tasks)
        print(card.metrics()["loss"])
        ```
    """
    require(isinstance(watch, Mapping | None), "watch takes its sets by name, such as {'english': rows}")
    lists = {"train_sets": train_sets, "test_sets": test_sets}
    sequence = _TrainerSequence(
        trainer, replay, lists, folder, watch or {}, settings or {}, evaluated_on, measure, objective, update
    )
    card = sequence.run(higher_is_better=higher_is_better, evaluated_on=evaluated_on)
    sequence.model.load_state_dict(sequence.methods.evaluation_weights(), strict=False)
    return card


class _TrainerSequence(TaskSequence):
    """Trains and measures with Hugging Face's `Trainer`. The arguments are those of `train_tasks`.

    Attributes:
        trainer: The trainer of the latest stage. Before the first stage, it is one that is only checked.
        rows: The test sets and the watched sets as a trainer has prepared them, by their `id`.
        trained: The names of the weights that any stage has trained.
    """

    measures_ahead = True

    def __init__(
        self,
        make_trainer: Callable[[Any], Any],
        replay: ReplayLoop,
        lists: dict[str, Any],
        folder: str | os.PathLike[str] | None,
        watch: Mapping[str, Any],
        settings: Mapping[str, Any],
        evaluated_on: str,
        measure: Keys,
        objective: Any,
        update: Any,
    ) -> None:
        super().__init__(replay, lists, watch, folder, measure)
        require(
            not replay.memory.buffer.is_online,
            "a Trainer makes its own batches, so it cannot fill an online buffer",
        )
        require(
            not (replay.with_task or replay.collate or replay.with_replayed),
            "the Trainer's data_collator makes the batches: leave out with_task, with_replayed, record and collate",
        )
        self.methods = Methods(objective, update, self.extra)
        self.trainers = Trainers(make_trainer)
        self.trainer = trainer = self._trial_trainer(is_review=False)
        self.model, self.device, self.processes = trainer.model, trainer.args.device, trainer.args.world_size
        self._settle_seed(trainer.args.seed)
        self.extra.setdefault("samples_trained", 0)

        self.settings = self._recorded_settings() | self.methods.settings | dict(settings)
        self.callbacks = sorted(type(x).__name__ for x in trainer.callback_handler.callbacks if _may_train(x))
        self._try_stages()
        self.rows = {id(x): Rows(self.trainers.of(Stage({0: x}))) for x in (*self.test_sets, *watch.values())}
        replay.make_probe = partial(TrainerProbe, self.trainers, replay.transform)

        self.trained = set(self.saved.state.get("weights", ()))
        self.digests |= {f"frozen weights {name}": checksum(x)[:10] for name, x in self._frozen().items() if folder}
        self.call = self.settings | {
            "code": code_digest(trainer, trainer.data_collator, trainer.compute_loss_func, trainer.compute_metrics),
            "layers": checksum(repr(self.model))[:10],  # With their options, such as the rate of dropout.
            "evaluated_on": evaluated_on,
        }

    def train(self, stage: Stage) -> None:
        trainer = self.trainer = self.trainers.of(stage, bool(stage.draws))
        if not self.extra.get("shares_seed"):  # As all stages did in a run that an earlier release began.
            self._give_own_folder_and_seed(trainer.args)
        self.trained |= {name for name, x in self.model.named_parameters(remove_duplicate=False) if x.requires_grad}
        self.methods.attach(trainer)
        # A trainer's checkpoint does not hold the average of the weights, so such a stage cannot resume from one.
        note = self.saved.path.with_name(CHECKPOINT) if self.saved.path and not self.methods.average else None
        try:
            _train(trainer, stage, note, self.replay.position)
        finally:
            release(trainer)
        self.extra["samples_trained"] += round(len(stage) * trainer.state.epoch)

    def finish_task(self, data: Any) -> None:
        if self.methods.penalties and self.replay.plans[-1].trains:
            with isolated(derive_seed(self.replay.memory.seed, "after task", self.replay.task) % 2**32):
                self.methods.finish_task(Rows(self.trainers.of(Stage({0: data}))))

    def measure(self, data: Any, task: int) -> dict[str, float]:
        with using_weights(self.model, self.methods.evaluation_weights()):
            found = {} if self.keys == ["loss"] else trainers_metrics(self.trainers, data)
            if "loss" in self.keys:
                found["loss"] = self.rows[id(data)].loss()
        return found

    def log(self, values: dict[str, float]) -> None:
        self.trainer.log({f"test_{key}": value for key, value in values.items()})

    def record(self, card: Scorecard) -> None:
        card.settings = {"own": self.settings}
        card.facts["samples_trained"] = self.extra["samples_trained"]
        card.facts["parameters"] = sum(x.numel() for x in self.model.parameters())

    def weights(self) -> dict[str, Any]:
        frozen = self._frozen()
        return {name: x for name, x in self.model.state_dict().items() if name not in frozen}

    def _frozen(self) -> dict[str, Any]:
        """The weights that no stage has trained. They are not saved, so a later call must bring the same ones."""
        parameters = self.model.named_parameters(remove_duplicate=False)
        return {name: x for name, x in parameters if not x.requires_grad and name not in self.trained}

    def _trial_trainer(self, is_review: bool) -> Any:
        """The trainer that a stage of this kind would get. It never trains."""
        return self.trainers.of(Stage({self.replay.first_task: self.test_sets[0]}, is_review))

    def _recorded_settings(self) -> dict[str, Any]:
        name = getattr(getattr(self.model, "config", None), "name_or_path", "") or type(self.model).__name__
        count = sum(x.numel() for x in self.model.parameters() if x.requires_grad)
        settings = {"model": f"{name} with {count:,} trained weights", **adapters(self.model)}
        settings["learning"] = changed_arguments(self.trainer.args)
        if self.replay.learner.strategy.replays:
            settings["review"] = changed_arguments(self._trial_trainer(is_review=True).args)
            if self.replay.memory_share and "max_steps" in settings["review"]:
                warnings.warn(FIXED_STEPS, stacklevel=4)
        return settings

    def _settle_seed(self, given: int) -> None:
        """A loop with no seed of its own takes the trainer's. Two different seeds are refused."""
        memory = self.replay.memory
        if self.replay.follows_global_seed:
            memory.seed, self.replay.follows_global_seed = given, False
        require(
            given in (DEFAULT_SEED, memory.seed) or self.extra.get("shares_seed"),
            f"the Trainer's seed is {given}, and the loop's is {memory.seed}: pass both the same",
        )

    def _try_stages(self) -> None:
        """Batches each training set with a row of an earlier one, to find a mismatch before any training."""
        replay, replays, earlier = self.replay, self.replay.learner.strategy.replays, {}
        if replay.first_task and not callable(replay.initial_memory):
            earlier[0] = [replay.initial_memory[0]]
        for task, data in enumerate(self.train_sets, replay.first_task):
            if data is None:
                continue
            stage = Stage({task: data} | earlier, transform=replay.transform)
            trainer = self.trainers.of(stage, bool(replay.memory_share and replays))
            try:
                with isolated(0):
                    Rows(trainer).batch([0, -1])
            except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
                raise UsageError(
                    f"the trainer cannot batch the tasks {sorted(stage.tasks)} ({error}): "
                    "give all sets the same form, and leave out memory_share if the trainer needs a Dataset"
                ) from error
            if replays:
                earlier[task] = [data[0]]

    def _give_own_folder_and_seed(self, args: Any) -> None:
        """The first stage keeps the run's seed, so that it trains exactly as the user's trainer would alone."""
        from transformers import set_seed

        (task, number), seed = self.replay.position, self.replay.memory.seed
        args.output_dir = str(Path(args.output_dir, f"task-{task}-stage-{number}"))
        if task or number:
            seed = derive_seed(seed, "stage", task, number) % 2**32
        if seed != args.seed:
            set_seed(seed)
            args.seed = seed


def _may_train(callback: Any) -> bool:
    """Whether a callback may change training. Of the library's own, only early stopping can."""
    kind = type(callback)
    return kind.__name__ == "EarlyStoppingCallback" or not kind.__module__.startswith("transformers.")


def _train(trainer: Any, stage: Stage, note: Path | None, position: list[int]) -> None:
    """Trains a stage, from the trainer's latest checkpoint if it wrote one in this stage before it was killed.

    The file `note` names that checkpoint. It also holds the time of writing, since another run may use the same
    `output_dir`.
    """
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
