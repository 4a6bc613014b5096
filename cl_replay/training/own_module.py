"""Replay for a LightningModule that keeps its own `training_step` and `configure_optimizers`."""

import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, LearningRateMonitor, ModelSummary, ProgressBar
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, RandomSampler

from cl_replay.common.devices import device_name
from cl_replay.errors import DivergedError, UsageError, require, require_choice
from cl_replay.replay.loop.processes import of_first_process
from cl_replay.replay.loop.replay_loop import ReplayLoop
from cl_replay.replay.loop.scorecard import Scorecard, result_name
from cl_replay.replay.loop.stage import Stage
from cl_replay.replay.loop.task_sequence import Directions, Keys, TaskSequence, code_digest
from cl_replay.settings.content import content_of
from cl_replay.settings.description import describe
from cl_replay.training.carried_state import KeepWeights, RefuseCarriedState
from cl_replay.training.trainer import lightning_internals
from cl_replay.training.trainer.setup import silence_stray_warnings

IsRight = Callable[[Any, Any], Any]
DECISIVE_FLAGS = ("accumulate_grad_batches", "gradient_clip_val", "limit_train_batches", "overfit_batches")
HARMLESS = Checkpoint | LearningRateMonitor | ModelSummary | ProgressBar
"""Callbacks that cannot change a result."""
ONE_BOOL = "is_right must give one bool for each sample"
REFUSED_OPTIONS = {
    "sampler": "fit_tasks shuffles each stage itself: loop over ReplayLoop.stages to use your own loader",
    "batch_sampler": "fit_tasks makes the batches itself: loop over ReplayLoop.stages to use your own loader",
    "generator": "the loop's seed decides the order: pass seed= to ReplayLoop",
    "collate_fn": "the loop makes batches too: pass collate= to ReplayLoop",
}
_trained: weakref.WeakSet[LightningModule] = weakref.WeakSet()


def highest_logit_is_label(module: LightningModule, batch: Any) -> Tensor:
    """The default `is_right`, for batches `(x, y)`, or with task labels `((x, y), task)`."""
    remedy = "pass is_right=, a function of the module and a batch that says which samples it gets right"
    require(isinstance(batch, list | tuple) and len(batch) == 2, f"a batch is not a pair (x, y): {remedy}")
    if isinstance(batch[0], list | tuple):
        (x, y), task = batch
        logits = module(x, task)
    else:
        x, y = batch
        logits = module(x)
    is_usual = isinstance(logits, Tensor) and logits.ndim == 2 and logits.shape[1] > 1
    is_usual = is_usual and isinstance(y, Tensor) and y.shape == (len(logits),)
    require(is_usual, f"forward does not give a logit for each class, or y is not one label a sample: {remedy}")
    if logits.isnan().any():
        raise DivergedError("the module's logits are NaN: training has diverged")
    return logits.argmax(1) == y


def fit_tasks(
    module: LightningModule,
    replay: ReplayLoop,
    train_sets: Sequence[Any],
    test_sets: Sequence[Any],
    trainer: Callable[[Stage], Trainer],
    folder: str | os.PathLike[str] | None = None,
    batch_size: int = 32,
    is_right: IsRight = highest_logit_is_label,
    validation_sets: Sequence[Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    measure: Keys = "accuracy",
    higher_is_better: Directions = None,
    **loader_options: Any,
) -> Scorecard:
    """Trains `module` in place, with one `Trainer.fit` for each stage, and measures it after each task.

    Args:
        module: Its `configure_optimizers` is called anew for each stage.
        replay: The strategy, the buffer and the seed.
        train_sets: A data set for each task. That of a task which the folder has finished may be None.
        test_sets: A data set for each task.
        trainer: Makes a new trainer for a stage, with new callbacks and plugins. Give all the same logger, which
            gets the matrix and the metrics.
        folder: For `results.json` and the state. A call goes on from it, after a kill or with further tasks.
        batch_size: In each process. With an online buffer, of the new samples in a step.
        is_right: Of the module and a test batch, gives a bool for each sample.
        validation_sets: For the module's `validation_step`, which gets those of the stage's tasks.
        settings: Recorded beside the module's `hparams`, to tell runs apart.
        measure: `accuracy`, a key that the module's `test_step` logs, or a list of them.
        higher_is_better: For a measure whose name does not say it, or a dict for several.
        loader_options: For each `DataLoader`, such as `num_workers`.
    """
    sets = {"train_sets": train_sets, "test_sets": test_sets} | (
        {"validation_sets": validation_sets} if validation_sets else {}
    )
    sequence = _Sequence(replay, sets, {}, folder, measure)
    _check_arguments(module, replay, trainer, bool(sequence.state))
    _check_loader_options(loader_options, replay)
    require(batch_size > 0, f"batch_size must be above 0, not {batch_size}")
    require(
        sequence.keys == ["accuracy"] or is_overridden("test_step", module),
        "measure takes the keys that the module's test_step logs, and it has no test_step",
    )
    silence_stray_warnings()
    sequence.start(module, trainer, is_right, validation_sets, loader_options | {"batch_size": batch_size})
    own = {"module": type(module).__name__, **module.hparams, "batch_size": batch_size, **(settings or {})}
    own["drop_last"] = bool(loader_options.get("drop_last"))
    given = {name: vars(module).get(name) for name in inspect.signature(type(module)).parameters}
    call = own | {"code": code_digest(module, is_right, replay.transform, replay.collate), "arguments": given}
    sizes = list(map(len, test_sets)) if result_name(sequence.keys[0]) == "accuracy" else []
    sequence.own = own
    return sequence.run(call, {}, higher_is_better, test_sizes=sizes)


class _Sequence(TaskSequence):
    model: LightningModule
    latest: Any = None

    def start(
        self,
        module: LightningModule,
        make: Callable[[Stage], Trainer],
        is_right: IsRight,
        validation_sets: Any,
        options: dict[str, Any],
    ) -> None:
        self.model, self.make, self.is_right, self.validation_sets = module, make, is_right, validation_sets
        self.options: dict[str, Any] = options | {"collate_fn": self.replay.collate, "shuffle": None}
        self.recipes = self.extra.setdefault("recipes", {})
        # A folder is taken up only with the trainers that it had.
        for kind, recipe in self.recipes.items():
            self._next_trainer(Stage({self.replay.first_task: self.test_sets[0]}, kind == "review"))
            for name, now in describe(_flags(self.latest)).items():
                before = recipe.get(name, now)
                require(
                    before == now,
                    f"the folder holds a run whose {kind} {name} is {before}, not {now}: choose another",
                )

    def _next_trainer(self, stage: Stage) -> None:
        trainer: Any = self.make(stage)
        require(
            isinstance(trainer, Trainer) and not trainer.global_step, "trainer must make a new Trainer each time"
        )
        self.latest, before = trainer, self.latest
        require(
            trainer.world_size == 1 or self.latest.strategy.cluster_environment.creates_processes_externally,
            "for several devices, start the script with torchrun or srun: otherwise set devices=1",
        )
        require(
            trainer.world_size == 1 or not stage.online_pass, "an online buffer needs one process: set devices=1"
        )
        is_limited = trainer.max_epochs not in (None, -1) or trainer.max_steps != -1
        require(is_limited, "each stage's trainer needs max_epochs or max_steps")
        if before is not None:
            lightning_internals.continue_logged_steps(trainer, before)
        callbacks = self.latest.callbacks
        if not stage.is_review:
            self.callbacks = sorted(type(each).__name__ for each in callbacks if not isinstance(each, HARMLESS))
        self.latest.callbacks = [KeepWeights(self.model), RefuseCarriedState(), *callbacks]
        self.model.trainer = trainer

    def build(self) -> None:
        self.model.setup("fit")
        self.model.configure_model()

    def train(self, stage: Stage) -> None:
        self._next_trainer(stage)
        _trained.add(self.model)
        first = self.replay.first_task
        sets = {
            task: self.validation_sets[task - first]
            for task in stage.tasks
            if task >= first and self.validation_sets
        }
        batches = _OnlinePass(stage, self.options["batch_size"]) if stage.online_pass else self._shuffled(stage)
        self.latest.fit(
            self.model, batches, self._in_order({task - first: x for task, x in sets.items()}) if sets else None
        )
        self.recipes.setdefault("review" if stage.is_review else "learning", describe(_recipe(self.latest)))

    def _shuffled(self, stage: Stage) -> DataLoader:
        # The first stage draws as the user's own shuffled loader would.
        is_first = self.replay.position == [0, 0] and self.replay.memory.seed == torch.initial_seed()
        rng = None if is_first else stage.generator
        order = _Order(stage, rng, self.latest.world_size, self.latest.global_rank)
        # BatchNorm cannot train on a batch of one sample.
        is_lone = len(order) % self.options["batch_size"] == 1 < len(order)
        is_lone = is_lone and any(isinstance(layer, _BatchNorm) for layer in self.model.modules())
        return self._loader(stage, sampler=order, generator=rng, drop_last=is_lone or self.own["drop_last"])

    def _loader(self, data: Any, **changed: Any) -> DataLoader:
        return DataLoader(data, **self.options | changed)

    def _in_order(self, sets: dict[int, Any]) -> DataLoader:
        stages = [Stage({task: data}, False, self.replay.with_task) for task, data in sets.items()]
        return self._loader(ConcatDataset(stages), drop_last=False, generator=torch.Generator())

    def measure(self, data: Any, task: int) -> dict[str, float]:
        module, loader, home = self.model, self._in_order({task: data}), self.model.device
        device = self.latest.strategy.root_device
        found: Mapping[str, float] = {}
        if self.keys != ["accuracy"]:
            # In each process alone, so that no row is repeated to fill a batch.
            [found] = Trainer(
                accelerator=device.type,
                devices=1 if device.index is None else [device.index],
                precision=self.latest.precision,
                plugins=[LightningEnvironment()],
                callbacks=[KeepWeights(module)],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                inference_mode=False,
            ).test(module, loader, verbose=False)
            module.trainer = self.latest
        if "accuracy" in self.keys and "accuracy" not in found:
            found = {"accuracy": _accuracy(module.to(device).eval(), loader, self.is_right), **found}
        module.to(home)
        return dict(found)

    def log(self, values: dict[str, float]) -> None:
        for logger in self.latest.loggers:
            logger.log_metrics(values, step=lightning_internals.logged_steps(self.latest))
            logger.save()

    def facts(self) -> dict[str, Any]:
        replay = self.replay
        sizes = [plan.sizes[-1] for plan in replay.plans[replay.first_task :]]
        sizes += map(len, self.train_sets[len(sizes) :])
        counts = {"training_samples": sum(sizes), "test_samples": sum(map(len, self.test_sets))}
        self.card.settings = {"own": self.own | counts | self.recipes}
        self.card.content |= content_of(type(self.model), "model.own")
        device = self.latest.strategy.root_device if self.latest else self.model.device
        return {
            "device": device.type,
            "device_name": device_name(device),
            "processes": self.latest.world_size if self.latest else 1,
        }


@dataclass
class _OnlinePass:
    stage: Stage
    batch_size: int

    def __iter__(self) -> Iterator[Any]:
        return self.stage.batches(self.batch_size)


class _Order(DistributedSampler):
    """One process's share of a shuffle. The processes' batches together are those of one process."""

    def __init__(self, stage: Stage, rng: torch.Generator | None, processes: int, rank: int) -> None:
        super().__init__(stage, processes, rank)
        self.stage, self.shuffler = stage, RandomSampler(stage, generator=rng)

    def __iter__(self) -> Iterator[int]:
        order = of_first_process(list(self.shuffler))
        yield from (order * self.num_replicas)[self.rank : self.total_size : self.num_replicas]

    def set_epoch(self, epoch: int) -> None:
        self.stage.set_epoch(epoch)


def _check_arguments(
    module: LightningModule, replay: ReplayLoop, trainer: Callable[[Stage], Trainer], goes_on: bool
) -> None:
    require(isinstance(module, LightningModule), f"module must be a LightningModule, not {type(module).__name__}")
    require(
        goes_on or module not in _trained,
        "this module has the weights of an earlier fit_tasks: build one for each run",
    )
    takes_stage = callable(trainer) and inspect.signature(trainer).parameters
    require(takes_stage, "trainer must make a new one for each stage: lambda stage: Trainer(...)")
    if replay.learner.strategy.from_scratch and replay.model is not None:
        is_part = not set(replay.model.parameters()).isdisjoint(module.parameters())
        require(is_part, "the loop would reset another model's weights: give it this module as model=")


def _check_loader_options(options: dict[str, Any], replay: ReplayLoop) -> None:
    for name, value in options.items():
        require_choice("a DataLoader's option", name, list(inspect.signature(DataLoader).parameters)[1:])
        require(value is None or name not in REFUSED_OPTIONS, f"{name} is refused; {REFUSED_OPTIONS.get(name)}")
    require(
        options.get("shuffle") in (None, True),
        "shuffle=False would put all replayed samples last: loop over ReplayLoop.stages to use your own loader",
    )
    has_online_pass = replay.memory.buffer.is_online and replay.learner.strategy.learns_in_turn
    require(
        not (has_online_pass and options.get("drop_last")),
        "an online buffer is offered every sample after its step: leave out drop_last",
    )


def _flags(trainer: Trainer) -> dict[str, Any]:
    flags = {"epochs": trainer.max_epochs, "steps": trainer.max_steps, "precision": trainer.precision}
    return flags | {flag: getattr(trainer, flag) for flag in DECISIVE_FLAGS}


def _recipe(trainer: Trainer) -> dict[str, Any]:
    """What can be seen of how a stage was optimised."""
    recipe = _flags(trainer) | {
        "schedulers": [type(each.scheduler).__name__ for each in trainer.lr_scheduler_configs]
    }
    for number, optimizer in enumerate(trainer.optimizers):
        recipe[f"optimizer{number or ''}"] = {"name": type(optimizer).__name__, **optimizer.defaults}
    return recipe


@torch.no_grad()
def _accuracy(module: LightningModule, loader: DataLoader, is_right: IsRight) -> float:
    """Batches take the way that they would in `Trainer.test`: through the precision and the module's hooks."""
    trainer, answers = module.trainer, []
    trainer.testing = True
    for batch in loader:
        batch = module.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
        batch = module.on_after_batch_transfer(module.transfer_batch_to_device(batch, module.device, 0), 0)
        with trainer.precision_plugin.test_step_context():
            answers.append(_bools(is_right(module, batch)))
    trainer.testing = False
    right = torch.cat(answers)
    require(len(right) == len(loader.dataset), ONE_BOOL)  # type: ignore[arg-type]
    return int(right.sum()) / len(right)


def _bools(answer: Any) -> Tensor:
    try:
        right = torch.atleast_1d(torch.as_tensor(answer))
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(ONE_BOOL) from error
    require(right.dtype == torch.bool, f"{ONE_BOOL}, not {right.dtype}")
    require(
        right.ndim == 1,
        f"{ONE_BOOL}, not the shape {tuple(right.shape)}: reduce it, as with .flatten(1).all(1), "
        "or give your own measure to a Scorecard",
    )
    return right
