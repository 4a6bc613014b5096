"""Checks that a trainer's flags and callbacks suit a stream of tasks, and adjusts a few of its settings."""

import warnings

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from cl_replay.checkpoints.run_state import AtomicCheckpointIO
from cl_replay.errors import require
from cl_replay.training.trainer import lightning_internals
from cl_replay.training.trainer.signals import StopTogether

EPOCHS = "would count over the whole stream: set model.learning.epochs and model.review.epochs"
PARTIAL = "would drop samples that the results count on: use trainer.fast_dev_run for a quick check"
EVALUATION = "has no effect, since the model decides when to validate: set model.evaluate"
FIXED_FLAGS: dict[str, tuple[list[float | None], str]] = {
    "max_epochs": ([None, -1], EPOCHS),
    "min_epochs": ([None, 0], EPOCHS),
    "min_steps": ([None, 0], EPOCHS),
    "overfit_batches": ([0, 0.0], PARTIAL),
    "limit_train_batches": ([1.0], PARTIAL),
    "limit_val_batches": ([1.0], PARTIAL),
    "limit_test_batches": ([1.0], PARTIAL),
    "val_check_interval": ([1.0], EVALUATION),
    "check_val_every_n_epoch": ([1], EVALUATION),
}
"""The flags that must stay unset. Each has the values that count as unset, and the reason for refusing others."""
STOCK_CALLBACKS = (
    "Callback",
    "LambdaCallback",
    "Checkpoint",
    "ModelCheckpoint",
    "EarlyStopping",
    "Timer",
    "SpikeDetection",
    "ProgressBar",
    "TQDMProgressBar",
    "RichProgressBar",
    "ModelSummary",
    "RichModelSummary",
    "LearningRateMonitor",
    "DeviceStatsMonitor",
    "ThroughputMonitor",
    "BasePredictionWriter",
    "SaveConfigCallback",
)
"""Lightning's callbacks that work here. Its other callbacks are refused, including any that it adds later."""


def check_trainer(trainer: Trainer) -> None:
    """Refuses any flag, callback or strategy that cannot work with a stream of tasks."""
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        _lift_fast_dev_limits(trainer)
    for flag, (unset, reason) in FIXED_FLAGS.items():
        # Values are compared as text, since a limit of 1 means one batch and 1.0 means all of them.
        require(repr(getattr(trainer, flag, None)) in map(repr, unset), f"trainer.{flag} {reason}")
    require(trainer.accumulate_grad_batches > 0, "trainer.accumulate_grad_batches must be above 0")
    require((trainer.gradient_clip_val or 0) >= 0, "trainer.gradient_clip_val must be 0 or more")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        _check_callback(callback)
    strategy = trainer.strategy
    require(
        isinstance(strategy, SingleDeviceStrategy)
        or (type(strategy) is DDPStrategy and lightning_internals.launches_scripts(strategy)),
        "trainer.strategy must be ddp or one device: the others shard the heads or lose the run's state",
    )


def adapt_trainer(trainer: Trainer) -> None:
    """Prepares the trainer for `fit`."""
    trainer.reload_dataloaders_every_n_epochs = lightning_internals.ALWAYS  # type: ignore[attr-defined]
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()
    if isinstance(environment := getattr(trainer.strategy, "cluster_environment", None), SLURMEnvironment):
        environment.auto_requeue = False  # It would save inside an epoch, where no run can resume.
    if trainer.world_size > 1:
        trainer.callbacks.insert(0, StopTogether())  # type: ignore[attr-defined]


def silence_stray_warnings() -> None:
    # These warnings are caused by Lightning or by this package, so users can do nothing about them.
    warnings.filterwarnings("ignore", ".*isinstance.treespec, LeafSpec.. is deprecated")
    warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device` in `LightningModule`")
    warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # Frozen layers are meant to be.
    # Reviews are short by design, and each epoch's loss is logged anyway.
    warnings.filterwarnings("ignore", "The number of training batches .* is smaller than the logging interval")


def _check_callback(callback: Callback) -> None:
    stock = next(
        kind
        for kind in type(callback).__mro__
        if issubclass(kind, Callback) and kind.__module__.startswith("lightning.")
    )
    require(
        stock.__name__ in STOCK_CALLBACKS,
        f"{type(callback).__name__} assumes one optimizer, network and data set for the whole run, but each stage "
        "has its own. To average weights, set model.update to WeightAverage",
    )
    require(
        not isinstance(callback, ModelCheckpoint) or callback.every_n_epochs,
        "a ModelCheckpoint by steps or time saves inside an epoch, where no run can resume",
    )


def _lift_fast_dev_limits(trainer: Trainer) -> None:
    """Removes the limits that `fast_dev_run` sets.

    The module shortens each stage instead, so all tasks are tried.
    """
    fitting, stepping = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fitting.max_epochs = stepping.max_steps = -1
    trainer.limit_train_batches = trainer.limit_val_batches = trainer.limit_test_batches = 1.0
