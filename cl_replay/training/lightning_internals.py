"""All that depends on Lightning's private API. Check this file when the allowed versions of Lightning change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities.exceptions import SIGTERMException


def has_trainer(module: LightningModule) -> bool:
    return module._trainer is not None


def saves_inside_epochs(callback: ModelCheckpoint) -> bool:
    return bool(callback._every_n_train_steps or callback._train_time_interval)


def launches_scripts(strategy: DDPStrategy) -> bool:
    return strategy._start_method == "popen"


def lift_limits(trainer: Trainer, steps: bool) -> None:
    trainer.fit_loop.max_epochs = -1
    if steps:
        trainer.fit_loop.epoch_loop.max_steps = -1


def stop_slurm_requeueing(trainer: Trainer) -> None:
    environment = trainer._accelerator_connector.cluster_environment
    if isinstance(environment, SLURMEnvironment):
        environment.auto_requeue = False


class _AgreedSigterm(_SignalConnector):
    """Lightning's handler broadcasts from wherever the signal finds a process, which hangs the others."""

    is_asked = False

    def _sigterm_notifier_fn(self, signum: Any, _: Any) -> None:
        self.is_asked = True

    def stop_if_any_is_asked(self) -> None:
        strategy = self.trainer.strategy
        asked = torch.full((1,), int(self.is_asked), device=strategy.root_device)
        torch.distributed.all_reduce(asked)
        if asked.item():
            # Lightning kills the first process when another has ended with an error code.
            getattr(strategy.launcher, "procs", []).clear()
            torch.distributed.all_reduce(asked)
            raise SIGTERMException


def agree_on_sigterm(trainer: Trainer) -> None:
    """All processes stop before the same step, whichever of them got the signal."""
    connector = trainer._signal_connector = _AgreedSigterm(trainer)
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = connector.stop_if_any_is_asked  # type: ignore[method-assign]


@contextmanager
def validating(trainer: Trainer) -> Iterator[None]:
    """Lightning's validation hooks around one of our evaluations. What they log goes to the loggers."""

    def call_hooks(name: str) -> None:
        call._call_callback_hooks(trainer, name)
        call._call_lightning_module_hook(trainer, name)

    trainer.validating = True
    results, callbacks = trainer.fit_loop.epoch_loop.val_loop._results, trainer.callbacks  # type: ignore[attr-defined]
    trainer.callbacks = [each for each in callbacks if not isinstance(each, ProgressBar)]  # type: ignore[attr-defined]
    try:
        with torch.no_grad():
            call_hooks("on_validation_start")
            call_hooks("on_validation_epoch_start")
        yield
        with torch.no_grad():
            call_hooks("on_validation_epoch_end")
            logged = results.metrics(on_step=False)
            trainer.callback_metrics.update(logged["callback"])
            trainer._logger_connector.log_metrics(logged["log"], step=trainer.global_step)
            results.clear()
            call_hooks("on_validation_end")
    finally:
        trainer.training, trainer.callbacks = True, callbacks  # type: ignore[attr-defined]


def allow_unused_parameters(trainer: Trainer) -> None:
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True


def continue_logged_steps(trainer: Trainer, before: Trainer) -> None:
    """So that the two trainers' logs share one axis. `max_steps` and schedules do not read this count."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = logged_steps(before)


def logged_steps(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


class _NoSlurmCheckpoints(_CheckpointConnector):
    @property
    def _hpc_resume_path(self) -> None:
        return None


def ignore_slurm_checkpoints(trainer: Trainer) -> None:
    """Under Slurm, Lightning resumes from any `hpc_ckpt_*` in the root folder, and has no flag against that."""
    trainer._checkpoint_connector = _NoSlurmCheckpoints(trainer)


def close_epoch(checkpoint: dict[str, Any]) -> None:
    """Mark Lightning's last epoch as over. With `max_steps` set, it would resume inside that one."""
    loop = checkpoint["loops"]["fit_loop"]
    for counts in loop["epoch_progress"].values():
        counts["completed"] = counts["processed"]
    batches = loop["epoch_loop.batch_progress"]
    batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
    checkpoint.get("callbacks", {}).pop("Timer", None)  # max_time starts anew on a resume.
