"""All uses of Lightning's private names. `test_lightning_internals.py` checks that they still work."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

ALWAYS = -1
"""With this value of `reload_dataloaders_every_n_epochs`, Lightning reloads even before the first epoch."""


def run_validation(trainer: Trainer) -> None:
    """Runs Lightning's validation loop between two epochs."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def act_after_validation(callback: EarlyStopping | ModelCheckpoint) -> None:
    """Makes the callback act after validation.

    By default it acts at the end of an epoch, but by then the run has already moved on to its next stage.
    """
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
    """Makes `trainer` log from the step at which `before` stopped, so that their logs share one axis.

    This does not affect `max_steps` or any schedule.
    """
    loop = trainer.fit_loop.epoch_loop
    loop._batches_that_stepped = logged_steps(before)


def close_epoch(checkpoint: dict[str, Any]) -> None:
    """Marks Lightning's last epoch and validation as over. Otherwise it would resume inside them."""
    loop = checkpoint["loops"]["fit_loop"]
    for counts in loop["epoch_progress"].values():
        counts["completed"] = counts["processed"]
    for batches in (loop["epoch_loop.batch_progress"], loop["epoch_loop.val_loop.batch_progress"]):
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
