"""All that depends on Lightning's insides. test_lightning_internals.py has a test for each."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

ALWAYS = -1
"""As `reload_dataloaders_every_n_epochs`, this asks for a new loader even before the first epoch."""


def run_validation(trainer: Trainer) -> None:
    """Lightning's validation loop, between two epochs."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def act_after_validation(callback: EarlyStopping | ModelCheckpoint) -> None:
    """At the end of an epoch, where they act by default, the run has already moved on to its next stage."""
    if isinstance(callback, EarlyStopping):
        callback._check_on_train_epoch_end = False
    else:
        callback._save_on_train_epoch_end = False


def launches_scripts(strategy: DDPStrategy) -> bool:
    return strategy._start_method == "popen"


def allow_unused_parameters(trainer: Trainer) -> None:
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True


def logged_steps(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def continue_logged_steps(trainer: Trainer, before: Trainer) -> None:
    """So that the two trainers' logs share one axis. `max_steps` and schedules do not read this count."""
    loop = trainer.fit_loop.epoch_loop
    loop._batches_that_stepped = logged_steps(before)


def close_epoch(checkpoint: dict[str, Any]) -> None:
    """Marks Lightning's last epoch and validation as over. Otherwise it would resume inside them."""
    loop = checkpoint["loops"]["fit_loop"]
    for counts in loop["epoch_progress"].values():
        counts["completed"] = counts["processed"]
    for batches in (loop["epoch_loop.batch_progress"], loop["epoch_loop.val_loop.batch_progress"]):
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
