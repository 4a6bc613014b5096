"""Fitting a stock Trainer to a task stream, and refusing the flags that cannot work with one."""

import warnings
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from cl_replay.errors import UsageError, require
from cl_replay.models.network import Network
from cl_replay.replay.probe import evaluating
from cl_replay.training import lightning_internals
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
    steps = trainer.accumulate_grad_batches
    require(steps > 0, f"trainer.accumulate_grad_batches must be above 0, not {steps}")
    clip = trainer.gradient_clip_val
    require(clip is None or clip >= 0, f"trainer.gradient_clip_val must be 0 or more, not {clip}")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for kind, reason in REFUSED_CALLBACKS.items():
            require(not isinstance(callback, kind), f"{kind.__name__} {reason}")
        if isinstance(callback, callbacks.ModelCheckpoint) and lightning_internals.saves_inside_epochs(callback):
            raise UsageError("a ModelCheckpoint by steps or time saves inside an epoch, where no run can resume")
        if isinstance(callback, callbacks.ModelCheckpoint) and callback.monitor:
            warnings.warn(
                f"{callback.monitor} cannot be compared between tasks, so ModelCheckpoint's "
                "best may know the first task alone: keep the last checkpoint instead",
                stacklevel=1,
            )
        is_own = not type(callback).__module__.startswith("lightning.")
        for hook in ("on_validation_batch_start", "on_validation_batch_end") if is_own else ():
            require(
                not is_overridden(hook, callback, callbacks.Callback)
                or isinstance(callback, callbacks.ProgressBar),
                f"{type(callback).__name__}.{hook} would never be called: use on_validation_end",
            )
    strategy = trainer.strategy
    require(
        isinstance(strategy, SingleDeviceStrategy)
        or (type(strategy) is DDPStrategy and lightning_internals.launches_scripts(strategy)),
        "trainer.strategy must be ddp or one device: the others shard the heads or lose the run's state",
    )


def check_bfloat16(trainer: Trainer, network: Network) -> None:
    """With AVX-512, torch gives varying gradients for a strided convolution on a single pixel in bfloat16."""
    on_avx512 = trainer.strategy.root_device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if not (on_avx512 and trainer.precision.startswith("bf16")):
        return

    def check(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        require(
            max(inputs[0].shape[2:]) > 1 or max(layer.stride) == 1 or max(layer.kernel_size) == 1,
            "on this CPU, torch's bfloat16 gradient is wrong for a strided convolution on a 1 x 1 image, which "
            "these small images lead to: use full precision, a stem with no stride, or data.pad_to",
        )

    with ExitStack() as hooks, evaluating(network), torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, torch.nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(check))
        network(network.example())


def adapt_trainer(trainer: Trainer) -> None:
    # In a fast_dev_run the module limits each stage itself, so that the whole stream is tried.
    quick = bool(trainer.fast_dev_run)  # type: ignore[attr-defined]
    lightning_internals.lift_limits(trainer, steps=quick)
    if quick:
        trainer.limit_train_batches = 1.0
    trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]
    lightning_internals.stop_slurm_requeueing(trainer)  # It would save inside an epoch.
    if trainer.world_size > 1:
        lightning_internals.agree_on_sigterm(trainer)
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()


def silence_stray_warnings() -> None:
    # Lightning's use of torch, which no user can mend.
    warnings.filterwarnings("ignore", ".*isinstance.treespec, LeafSpec.. is deprecated")
    # A process may have no test sample, and an extension no test set.
    warnings.filterwarnings("ignore", "The ``compute`` method of metric TaskAccuracy was called before")
    # Reviews are short by design, and each epoch's loss is logged anyway.
    warnings.filterwarnings("ignore", "The number of training batches .* is smaller than the logging interval")


def _is_everything(limit: object) -> bool:
    return isinstance(limit, float) and limit == 1.0
