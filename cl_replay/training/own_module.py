"""Replay for a LightningModule that keeps its own `training_step` and `configure_optimizers`."""

import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, LearningRateMonitor, ModelSummary, ProgressBar
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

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
    """The default `is_right` of `fit_tasks`. It takes batches `(x, y)`, or `((x, y), task)` with task labels."""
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
    """Trains your LightningModule on each task in turn, with replay, and measures it after each task.

    Each stage is one `Trainer.fit`, with the module's own `training_step` and `configure_optimizers`.

    Args:
        module: The module to train in place. Its `configure_optimizers` is called again for each stage.
        replay: A new `ReplayLoop`, which holds the strategy, the buffer and the seed.
        train_sets: A training set for each task. It may be None for a task that `folder` has already finished.
        test_sets: A test set for each task.
        trainer: A function that takes a stage and returns a new `Trainer`, with new callbacks and plugins. It is
            also called before any training, to check its settings. If all trainers share a logger, that logger
            gets the scores and the metrics after each task.
        folder: Where to write `results.json` and `state.pt`. A later call with the same folder resumes the run,
            or adds further tasks to it.
        batch_size: The number of samples in each process's batch. With an online buffer, it counts the new
            samples alone, and the replayed ones are added to them.
        is_right: A function of the module and a test batch that returns one bool for each sample. By default a
            batch is `(x, y)`, and a sample is right if its highest logit in `module(x)` is that of `y`.
        validation_sets: A validation set for each task. The module's `validation_step` gets the sets of the tasks
            that are in the stage.
        settings: Anything else that affects the result. It is recorded beside the module's `hparams`, so that
            reports can tell runs apart.
        measure: What to record: `accuracy`, a key that the module's `test_step` logs, or a list of these.
        higher_is_better: Whether a higher score is better, for a measure whose name does not say so. For several
            measures, give a dict by name.
        **loader_options: Further arguments for each `DataLoader`, such as `num_workers`.

    Returns:
        The run's `Scorecard`.

    Example:
        ```python
        import torch
        from lightning import LightningModule, Trainer

        from cl_replay import Concurrent, ReplayLoop
        from cl_replay.training import fit_tasks


        class Net(LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 4)

            def forward(self, x):
                return self.layer(x)

            def training_step(self, batch):
                return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.5)


        def trainer(stage):
            return Trainer(max_epochs=5, devices=1, logger=False, enable_checkpointing=False)


        tasks = [[(torch.eye(4)[y], y) for y in classes * 20] for classes in ([0, 1], [2, 3])]
        card = fit_tasks(Net(), ReplayLoop(Concurrent(), seed=0), tasks, tasks, trainer)
        print(card.metrics()["acc"])
        ```
    """
    require(isinstance(module, LightningModule), f"module must be a LightningModule, not {type(module).__name__}")
    takes_stage = callable(trainer) and inspect.signature(trainer).parameters
    require(takes_stage, "trainer must be a function that makes a Trainer for a stage: lambda stage: Trainer(...)")
    require(batch_size > 0, f"batch_size must be above 0, not {batch_size}")
    silence_stray_warnings()
    lists = {"train_sets": train_sets, "test_sets": test_sets}
    if validation_sets:
        lists["validation_sets"] = validation_sets
    sequence = _ModuleSequence(
        module, replay, lists, trainer, folder, batch_size, is_right, settings or {}, measure, loader_options
    )
    sizes = list(map(len, test_sets)) if result_name(sequence.keys[0]) == "accuracy" else []
    return sequence.run(higher_is_better=higher_is_better, test_sizes=sizes)


class _ModuleSequence(TaskSequence):
    """Trains and measures with Lightning. The arguments are those of `fit_tasks`.

    Attributes:
        trainer: The trainer of the latest stage. Before the first stage, it is one that is only checked.
        recipes: How the first learning stage and the first review were optimised.
    """

    model: LightningModule

    def __init__(
        self,
        module: LightningModule,
        replay: ReplayLoop,
        lists: dict[str, Any],
        make_trainer: Callable[[Stage], Trainer],
        folder: str | os.PathLike[str] | None,
        batch_size: int,
        is_right: IsRight,
        settings: Mapping[str, Any],
        measure: Keys,
        options: dict[str, Any],
    ) -> None:
        super().__init__(replay, lists, {}, folder, measure)
        self.model, self.make_trainer, self.is_right = module, make_trainer, is_right
        self.validation_sets = lists.get("validation_sets")
        self._check_module()
        _check_loader_options(options, replay)
        self.batch_size, self.drop_last = batch_size, bool(options.get("drop_last"))
        options = options | {"batch_size": batch_size, "collate_fn": replay.collate, "shuffle": None}
        self.loader: Callable[..., DataLoader] = partial(DataLoader, **options)

        self.settings = {"module": type(module).__name__, **module.hparams, "batch_size": batch_size, **settings}
        self.settings["drop_last"] = self.drop_last
        self.call = self.settings | {
            "code": code_digest(module, is_right, replay.transform, replay.collate),
            "arguments": {name: vars(module).get(name) for name in inspect.signature(type(module)).parameters},
        }

        self.trainer = module.trainer = self._trial_trainer("learning")
        self.device, self.processes = self.trainer.strategy.root_device, self.trainer.world_size
        self.callbacks = sorted(type(x).__name__ for x in self.trainer.callbacks if not isinstance(x, HARMLESS))
        self.recipes = self.extra.setdefault("recipes", {})
        for kind, recipe in self.recipes.items():
            flags = describe(_flags(self._trial_trainer(kind)))
            self.saved.require_same({kind: flags | recipe}, {kind: recipe | flags})  # The entries that both have.
        if self.saved.state.get("weights", {}).keys() - module.state_dict().keys():
            # The module builds these layers only as training starts, and the saved weights need them now.
            module.setup("fit")
            module.configure_model()

    def train(self, stage: Stage) -> None:
        trainer = self._new_trainer(stage)
        lightning_internals.continue_logged_steps(trainer, self.trainer)
        trainer.callbacks = [KeepWeights(self.model), RefuseCarriedState(), *trainer.callbacks]
        self.trainer = trainer
        _trained.add(self.model)
        batches = _OnlinePass(stage, self.batch_size) if stage.online_pass else self._shuffled(stage)
        trainer.fit(self.model, batches, self._validation(stage))
        self.recipes.setdefault("review" if stage.is_review else "learning", describe(_recipe(trainer)))

    def measure(self, data: Any, task: int) -> Mapping[str, float]:
        module, loader, home = self.model, self._in_order({task: data}), self.model.device
        found = {} if self.keys == ["accuracy"] else self._test(loader)
        module.trainer = self.trainer
        if "accuracy" in self.keys and "accuracy" not in found:
            found["accuracy"] = _accuracy(module.to(self.device).eval(), loader, self.is_right)
        module.to(home)
        return found

    def log(self, values: dict[str, float]) -> None:
        for logger in self.trainer.loggers:
            logger.log_metrics(values, step=lightning_internals.logged_steps(self.trainer))
            logger.save()

    def record(self, card: Scorecard) -> None:
        # A finished task's training set may be None, so its size is taken from its plan.
        sizes = [plan.sizes[-1] for plan in self.replay.plans[self.replay.first_task :]]
        sizes += map(len, self.train_sets[len(sizes) :])
        counts = {"training_samples": sum(sizes), "test_samples": sum(map(len, self.test_sets))}
        card.settings = {"own": self.settings | counts | self.recipes}
        card.content |= content_of(type(self.model), "model.own")

    def _check_module(self) -> None:
        require(
            self.saved.state or self.model not in _trained,
            "this module has the weights of an earlier fit_tasks: build one for each run",
        )
        require(
            self.keys == ["accuracy"] or is_overridden("test_step", self.model),
            "measure takes the keys that the module's test_step logs, and this module has no test_step",
        )
        if self.replay.learner.strategy.from_scratch and self.replay.model is not None:
            is_part = not set(self.replay.model.parameters()).isdisjoint(self.model.parameters())
            require(is_part, "the loop would reset another model's weights: give it this module as model=")

    def _trial_trainer(self, kind: str) -> Any:
        """The trainer that a stage of this kind would get. It never trains."""
        return self._new_trainer(Stage({self.replay.first_task: self.test_sets[0]}, kind == "review"))

    def _new_trainer(self, stage: Stage) -> Any:
        trainer: Any = self.make_trainer(stage)
        require(
            isinstance(trainer, Trainer) and not trainer.global_step, "trainer must make a new Trainer each time"
        )
        if trainer.world_size > 1:
            require(
                trainer.strategy.cluster_environment.creates_processes_externally,
                "for several devices, start the script with torchrun or srun: otherwise set devices=1",
            )
            require(not stage.online_pass, "an online buffer needs one process: set devices=1")
        is_limited = trainer.max_epochs not in (None, -1) or trainer.max_steps != -1
        require(is_limited, "each stage's trainer needs max_epochs or max_steps")
        return trainer

    def _shuffled(self, stage: Stage) -> DataLoader:
        # The first stage draws from the global generator, as the user's own shuffled loader would.
        is_first = self.replay.position == [0, 0] and self.replay.memory.seed == torch.initial_seed()
        rng = None if is_first else stage.generator
        order = _Order(stage, rng, self.trainer.world_size, self.trainer.global_rank)
        # BatchNorm cannot train on a batch of one sample.
        ends_with_one = len(order) > 1 and len(order) % self.batch_size == 1
        must_drop = ends_with_one and any(isinstance(layer, _BatchNorm) for layer in self.model.modules())
        return self.loader(stage, sampler=order, generator=rng, drop_last=must_drop or self.drop_last)

    def _validation(self, stage: Stage) -> DataLoader | None:
        tasks = [task - self.replay.first_task for task in stage.tasks if task >= self.replay.first_task]
        if self.validation_sets and tasks:
            return self._in_order({task: self.validation_sets[task] for task in tasks})
        return None

    def _in_order(self, sets: dict[int, Any]) -> DataLoader:
        data = Stage(sets, with_task=self.replay.with_task)
        return self.loader(data, drop_last=False, generator=torch.Generator())

    def _test(self, loader: DataLoader) -> dict[str, float]:
        """What the module's `test_step` logs. Each process tests alone, so no row is repeated to fill a batch."""
        tester = Trainer(
            accelerator=self.device.type,
            devices=1 if self.device.index is None else [self.device.index],
            precision=self.trainer.precision,
            plugins=[LightningEnvironment()],
            callbacks=[KeepWeights(self.model)],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            inference_mode=False,
        )
        return dict(tester.test(self.model, loader, verbose=False)[0])


@dataclass
class _OnlinePass:
    """Gives Lightning a new pass over a stage for each epoch."""

    stage: Stage
    batch_size: int

    def __iter__(self) -> Iterator[Any]:
        return self.stage.batches(self.batch_size)


class _Order(DistributedSampler):
    """One process's share of a shuffle. Together, the processes train on the batches that a single one would."""

    def __init__(self, stage: Stage, rng: torch.Generator | None, processes: int, rank: int) -> None:
        super().__init__(stage, processes, rank)
        self.stage, self.shuffler = stage, RandomSampler(stage, generator=rng)

    def __iter__(self) -> Iterator[int]:
        order = of_first_process(list(self.shuffler))
        yield from (order * self.num_replicas)[self.rank : self.total_size : self.num_replicas]

    def set_epoch(self, epoch: int) -> None:
        self.stage.set_epoch(epoch)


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
    """The main arguments of a trainer that has run, with its optimizers and schedulers."""
    recipe = _flags(trainer) | {
        "schedulers": [type(each.scheduler).__name__ for each in trainer.lr_scheduler_configs]
    }
    for number, optimizer in enumerate(trainer.optimizers):
        recipe[f"optimizer{number or ''}"] = {"name": type(optimizer).__name__, **optimizer.defaults}
    return recipe


@torch.no_grad()
def _accuracy(module: LightningModule, loader: DataLoader, is_right: IsRight) -> float:
    """As in `Trainer.test`, each batch passes through the precision plugin and the module's transfer hooks."""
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
    require(
        right.dtype == torch.bool and right.ndim == 1,
        f"{ONE_BOOL}, not {right.dtype} of the shape {tuple(right.shape)}. If it has one for each pixel or token, "
        "reduce it, as with .flatten(1).all(1), or log your own score in test_step and name it in measure=",
    )
    return right
