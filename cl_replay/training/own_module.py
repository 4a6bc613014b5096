"""Replay for a LightningModule that keeps its own `training_step` and `configure_optimizers`."""

import inspect
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, RandomSampler

from cl_replay.common.devices import device_name
from cl_replay.errors import DivergedError, UsageError, require, require_choice
from cl_replay.replay.loop.input_checks import require_samples
from cl_replay.replay.loop.replay_loop import ReplayLoop
from cl_replay.replay.loop.saved_run import SavedRun, data_digest
from cl_replay.replay.loop.scorecard import Scorecard
from cl_replay.replay.loop.stage import Stage
from cl_replay.replay.similarity.probe import evaluating
from cl_replay.settings.content import content_of
from cl_replay.settings.description import describe
from cl_replay.training.carried_state import RefuseCarriedState
from cl_replay.training.trainer import lightning_internals
from cl_replay.training.trainer.setup import silence_stray_warnings

IsRight = Callable[[Any, Any], Any]
DECISIVE_FLAGS = ("accumulate_grad_batches", "gradient_clip_val", "limit_train_batches")
CHANGED = "After a resume, a stage had another trainer or optimizer than the settings record."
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
    **loader_options: Any,
) -> Scorecard:
    """Trains `module` in place, with one `Trainer.fit` for each stage, and measures it after each task.

    Args:
        module: Its `configure_optimizers` is called anew for each stage.
        replay: The strategy, the buffer and the seed.
        train_sets: A data set for each task.
        test_sets: Likewise.
        trainer: Makes a new trainer for a stage, with new callbacks and plugins. Give all the same logger, which
            gets the matrix and the metrics.
        folder: Where to write `results.json`, and until the end the state from which the same call goes on.
        batch_size: With an online buffer, of the new samples in a step.
        is_right: Of the module and a test batch, gives a bool for each sample.
        validation_sets: For the module's `validation_step`, which gets those of the stage's tasks.
        settings: Recorded beside the module's `hparams`, to tell runs apart.
        loader_options: For each `DataLoader`, such as `num_workers`.
    """
    _check_arguments(module, replay, trainer)
    for name, sets in (("train_sets", train_sets), ("test_sets", test_sets), ("validation_sets", validation_sets)):
        is_list = isinstance(sets, list | tuple) and len(sets) == len(train_sets)
        require(is_list or sets is validation_sets is None, f"{name} must list a data set for each task")
        for task, each in enumerate(sets or ()):
            require_samples(each, f"{name}[{task}]")
    _check_loader_options(loader_options, replay)
    require(batch_size > 0, f"batch_size must be above 0, not {batch_size}")
    replay.expect(len(train_sets))
    recorded = {"module": type(module).__name__, **module.hparams, "batch_size": batch_size, **(settings or {})}
    recorded |= {"training_samples": sum(map(len, train_sets)), "test_samples": sum(map(len, test_sets))}
    recorded |= {"drop_last": bool(loader_options.get("drop_last"))}
    code = content_of(type(module), "model.own")
    saved = SavedRun(
        folder, replay, module, recorded | code | {"data": folder and data_digest([*train_sets, *test_sets])}
    )
    resumed = saved.restore(train_sets)
    own = dict(recorded)
    card = saved.scorecard(len(train_sets), settings={"own": own}, test_sizes=[len(test) for test in test_sets])
    own |= resumed.get("recipes", {})
    card.content |= code
    card.facts |= {"train_seconds": resumed.get("train_seconds", 0.0)}
    card.notes += resumed.get("notes", [])
    silence_stray_warnings()

    def loader(data: Any, **options: Any) -> DataLoader:
        given = {name: value for name, value in loader_options.items() if name not in ("drop_last", "shuffle")}
        given["collate_fn"] = replay.collate
        return DataLoader(data, **given | options)

    def shuffled(stage: Stage) -> DataLoader:
        rows = _NoLoneSample(_Shuffler(stage, generator=stage.generator), batch_size, recorded["drop_last"])
        return loader(stage, batch_sampler=rows, generator=stage.generator)

    def in_order(sets: Sequence[Any], tasks: list[int]) -> DataLoader:
        data: Any = ConcatDataset([Stage({task: sets[task]}, False, replay.with_task) for task in tasks])
        return loader(data, batch_size=batch_size, generator=torch.Generator())

    latest = None

    def save() -> None:
        recipes = {kind: own[kind] for kind in own.keys() - recorded.keys()}
        saved.save(recipes=describe(recipes), train_seconds=card.facts["train_seconds"], notes=card.notes)

    for task in range(len(card.matrix), len(train_sets)):
        start = time.perf_counter()
        for stage in replay.stages(train_sets[task]):
            latest = _checked(trainer(stage), latest)
            batches = _OnlinePass(stage, batch_size) if stage.online_pass else shuffled(stage)
            _trained.add(module)
            tasks = [each - replay.first_task for each in stage.tasks if each >= replay.first_task]
            latest.fit(module, batches, in_order(validation_sets, tasks) if validation_sets and tasks else None)
            kind = "review" if stage.is_review else "learning"
            before = own.setdefault(kind, _recipe(latest))
            if (
                kind in resumed.get("recipes", {})
                and before != describe(_recipe(latest))
                and CHANGED not in card.notes
            ):
                warnings.warn(CHANGED, stacklevel=2)
                card.notes.append(CHANGED)
            card.facts["train_seconds"] += time.perf_counter() - start
            save()
            start = time.perf_counter()
        device = latest.strategy.root_device if latest else module.device
        card.facts |= {"device": device.type, "device_name": device_name(device)}
        tests = [in_order(test_sets, [learned]) for learned in range(task + 1)]
        values = card.add(_accuracies(module, tests, is_right, device))
        save()
        if latest:
            for logger in latest.loggers:
                logger.log_metrics(values, step=lightning_internals.logged_steps(latest))
                logger.save()
    if saved.path:
        saved.path.unlink()
    return card


@dataclass
class _OnlinePass:
    stage: Stage
    batch_size: int

    def __iter__(self) -> Iterator[Any]:
        return self.stage.batches(self.batch_size)


class _Shuffler(RandomSampler):
    def set_epoch(self, epoch: int) -> None:
        """Lightning tells the sampler, and not the data set."""
        self.data_source.set_epoch(epoch)  # type: ignore[attr-defined]


class _NoLoneSample(BatchSampler):
    """A last batch of one sample joins the batch before, since BatchNorm cannot train on it."""

    def __len__(self) -> int:
        count = super().__len__()
        return count - (not self.drop_last and count > 1 and len(self.sampler) % self.batch_size == 1)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[list[int]]:
        batches = list(super().__iter__())
        if len(batches) > len(self):
            batches[-2:] = [batches[-2] + batches[-1]]
        yield from batches


def _check_arguments(module: LightningModule, replay: ReplayLoop, trainer: Callable[[Stage], Trainer]) -> None:
    require(isinstance(module, LightningModule), f"module must be a LightningModule, not {type(module).__name__}")
    require(module not in _trained, "this module has the weights of an earlier fit_tasks: build one for each run")
    require(isinstance(replay, ReplayLoop), "replay must be a loop, such as ReplayLoop(Concurrent())")
    require(not replay.plans, "this ReplayLoop has been used: make a new one")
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


def _checked(trainer: Trainer, before: Trainer | None) -> Trainer:
    require(isinstance(trainer, Trainer) and not trainer.global_step, "trainer must make a new Trainer each time")
    require(trainer.world_size == 1, "fit_tasks runs on one device: set devices=1")
    is_limited = trainer.max_epochs not in (None, -1) or trainer.max_steps != -1
    require(is_limited, "each stage's trainer needs max_epochs or max_steps")
    if before is not None:
        lightning_internals.continue_logged_steps(trainer, before)
    trainer.callbacks = [RefuseCarriedState(), *trainer.callbacks]  # type: ignore[attr-defined]
    return trainer


def _recipe(trainer: Trainer) -> dict[str, Any]:
    """What can be seen of how a stage was optimised."""
    recipe: dict[str, Any] = {
        "epochs": trainer.max_epochs,
        "steps": trainer.max_steps,
        "precision": trainer.precision,
        **{flag: getattr(trainer, flag) for flag in DECISIVE_FLAGS},
        "schedulers": [type(each.scheduler).__name__ for each in trainer.lr_scheduler_configs],
    }
    for number, optimizer in enumerate(trainer.optimizers):
        recipe[f"optimizer{number or ''}"] = {"name": type(optimizer).__name__, **optimizer.defaults}
    return recipe


@torch.no_grad()
def _accuracies(
    module: LightningModule, tests: list[DataLoader], is_right: IsRight, device: torch.device
) -> list[float]:
    home, accuracies = module.device, []
    with evaluating(module.to(device)):
        for test in tests:
            right = torch.cat([_bools(is_right(module, move_data_to_device(batch, device))) for batch in test])
            require(len(right) == len(test.dataset), ONE_BOOL)  # type: ignore[arg-type]
            accuracies.append(int(right.sum()) / len(right))
    module.to(home)
    return accuracies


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
