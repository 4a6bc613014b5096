"""Callbacks that choose by a metric, such as `EarlyStopping` and `ModelCheckpoint(monitor=...)`."""

import copy

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from cl_replay.errors import require
from cl_replay.training.trainer.lightning_internals import act_after_validation

NEED_NO_VALIDATION_SET = ("test/", "train/", "task", "epoch", "step")


class Monitors:
    """Checks the callbacks that monitor a metric, and resets them as the run moves on.

    A metric covers more tasks each time that a task is added, so its earlier best value no longer means anything.

    Args:
        callbacks: All of the trainer's callbacks.
        evaluate: The model's setting of that name.
        split: The split that the run is evaluated on, `test` or `val`.
    """

    def __init__(self, callbacks: list[Callback], evaluate: str, split: str) -> None:
        self._fresh_states = []
        for callback in callbacks:
            if not isinstance(metric := getattr(callback, "monitor", None), str):
                continue
            name = type(callback).__name__
            require(
                split != "test" or metric.startswith(NEED_NO_VALIDATION_SET),
                f"{name} would choose by {metric} on the test set: set data.validation. "
                "If you do want that, monitor a name such as test/acc",
            )
            require(evaluate != "never", f"{name} acts after each evaluation: unset model.evaluate")
            if isinstance(callback, EarlyStopping):
                require(evaluate == "epoch", f"{name} needs a value after each epoch: set model.evaluate to epoch")
            if isinstance(callback, EarlyStopping | ModelCheckpoint):
                act_after_validation(callback)
                state = copy.deepcopy(callback.state_dict())
                state.pop("last_model_path", None)
                self._fresh_states.append((callback, state))

    @property
    def has_stopped_early(self) -> bool:
        return any(
            isinstance(callback, EarlyStopping) and callback.stopping_reason != EarlyStoppingReason.NOT_STOPPED
            for callback, _ in self._fresh_states
        )

    def reset(self, kind: type[Callback]) -> None:
        for callback, state in self._fresh_states:
            if isinstance(callback, kind):
                callback.load_state_dict(copy.deepcopy(state))
