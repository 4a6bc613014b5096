"""Fitting a stock Trainer to a task stream, and refusing the flags that cannot work with one."""

import warnings

from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from cl_replay.errors import UsageError, require
from cl_replay.training.checkpoints import AtomicCheckpointIO

EPOCHS = "would count over the whole stream: set model.learning.epochs and model.review.epochs"
PARTIAL = "would drop samples that the plan counts on: use trainer.fast_dev_run for a quick check"
EVALUATION = "has no effect, since a stream is evaluated after tasks or stages: set model.evaluate"
ONE_OPTIMIZER = "assumes one optimizer and one data set for the whole run, but each stage has its own"
REFUSED_CALLBACKS = {
    callbacks.EarlyStopping: EPOCHS,
    callbacks.GradientAccumulationScheduler: "counts the whole stream's epochs: set accumulate_grad_batches",
    callbacks.StochasticWeightAveraging: ONE_OPTIMIZER,
    callbacks.BaseFinetuning: ONE_OPTIMIZER,
    callbacks.BatchSizeFinder: ONE_OPTIMIZER,
    callbacks.LearningRateFinder: ONE_OPTIMIZER,
}
# What Lightning puts in place of an unset `max_epochs` when `fit` starts.
IMPLICIT_MAX_EPOCHS = 1000


def check_trainer(trainer: Trainer) -> None:
    unset = (None, -1, IMPLICIT_MAX_EPOCHS) if trainer.state.fn else (None, -1)
    limited = not trainer.fast_dev_run  # type: ignore[attr-defined]
    for flag, given, reason in (
        ("max_epochs", limited and trainer.max_epochs not in unset, EPOCHS),
        ("min_steps", trainer.min_steps, EPOCHS),
        ("min_epochs", trainer.min_epochs, EPOCHS),
        ("overfit_batches", trainer.overfit_batches, PARTIAL),  # type: ignore[attr-defined]
        ("limit_train_batches", limited and not _is_everything(trainer.limit_train_batches), PARTIAL),
        ("limit_val_batches", limited and not _is_everything(trainer.limit_val_batches), EVALUATION),
        ("limit_test_batches", limited and not _is_everything(trainer.limit_test_batches), EVALUATION),
        ("val_check_interval", not _is_everything(getattr(trainer, "val_check_interval", None)), EVALUATION),
        ("check_val_every_n_epoch", trainer.check_val_every_n_epoch != 1, EVALUATION),
    ):
        require(not given, f"trainer.{flag} {reason}")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for kind, reason in REFUSED_CALLBACKS.items():
            require(not isinstance(callback, kind), f"{kind.__name__} {reason}")
        if isinstance(callback, callbacks.ModelCheckpoint) and (
            callback._every_n_train_steps or callback._train_time_interval
        ):
            raise UsageError("a ModelCheckpoint by steps or time saves inside an epoch, where no run can resume")
    strategy = trainer.strategy
    require(
        isinstance(strategy, SingleDeviceStrategy)
        or (type(strategy) is DDPStrategy and strategy._start_method == "popen"),
        "trainer.strategy must be ddp or one device: the others shard the heads or lose the run's state",
    )


def adapt_trainer(trainer: Trainer) -> None:
    trainer.fit_loop.max_epochs = -1
    trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        # The module limits each stage itself, so that the whole stream is tried.
        trainer.fit_loop.epoch_loop.max_steps = -1
        trainer.limit_train_batches = 1.0
    environment = trainer._accelerator_connector.cluster_environment
    if isinstance(environment, SLURMEnvironment):
        environment.auto_requeue = False  # It would save inside an epoch.
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()


def ignore_slurm_checkpoints() -> None:
    """Under Slurm, Lightning resumes from any `hpc_ckpt_*` in the root folder, and has no flag against that."""
    _CheckpointConnector._hpc_resume_path = None  # type: ignore[assignment,method-assign]


def silence_stray_warnings() -> None:
    # Lightning's use of torch, which no user can mend.
    warnings.filterwarnings("ignore", ".*isinstance.treespec, LeafSpec.. is deprecated")
    # Reviews are short by design, and each epoch's loss is logged anyway.
    warnings.filterwarnings("ignore", "The number of training batches .* is smaller than the logging interval")


def _is_everything(limit: object) -> bool:
    return isinstance(limit, float) and limit == 1.0
