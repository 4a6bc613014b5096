"""What a run shows while it trains."""

import sys
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from cl_replay.common.devices import device_name
from cl_replay.replay.plan import format_plan, format_scores


class StreamProgress(ProgressBar):
    """A progress bar for streams of tasks, to use in place of Lightning's.

    It prints the device, then each task's plan with any similarity scores, and shows one bar for each stage. It
    takes no arguments: pass `callbacks=[StreamProgress()]` to the `Trainer`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar = tqdm(disable=True)  # A bar that has been closed is disabled too.
        self._announced: list[str] = []

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self._enabled:
            others = f", the first of {trainer.world_size} processes" if trainer.world_size > 1 else ""
            print(f"Device: {device_name(trainer.strategy.root_device)}{others}", flush=True)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._enabled:
            return
        cursor, epochs, batches = pl_module.cursor, pl_module.stage_epochs, int(trainer.num_training_batches)
        if cursor.epoch == 0:
            self._close()
        # A strategy that reacts adds to the plan and its scores.
        lines = describe_plan(pl_module.history.plans[cursor.task]).splitlines()
        is_new_task = not (cursor.stage or cursor.epoch)
        if news := [line for line in lines if is_new_task or line not in self._announced]:
            print(*news, sep="\n", flush=True)
        self._announced = lines
        # A strategy that reacts has not chosen its later stages yet.
        of_all = "" if pl_module.replay.reacts else f"/{len(pl_module.plan.all_stages)}"
        title = (
            f"  task {cursor.task}, stage {cursor.stage + 1}{of_all} "
            f"({pl_module.stage_kind}), epoch {cursor.epoch + 1}/{epochs}"
        )
        if self._bar.disable:
            self._bar = tqdm(
                desc=title,
                total=epochs * batches,
                initial=cursor.epoch * batches,
                file=sys.stdout,
                dynamic_ncols=True,
                # A log file gets few lines, and none for a bar that has only just begun.
                mininterval=0.2 if sys.stdout.isatty() else 60,
                delay=0 if sys.stdout.isatty() else 1e-6,
                bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
            )
        self._bar.set_description(title, refresh=False)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *args: Any) -> None:
        if trainer.is_last_batch:
            self._bar.set_postfix_str(f"batch loss {outputs['loss'].item():.3g}", refresh=False)
        self._bar.update()
        if self._bar.n == self._bar.total:
            self._close()

    def _close(self, *args: Any, **kwargs: Any) -> None:
        self._bar.delay = 0
        self._bar.close()

    on_train_end = on_exception = _close


def describe_plan(plan: dict[str, Any]) -> str:
    reason = f"  ({plan['reason']})" if plan["task"] and plan["reason"] else ""
    stages = enumerate(plan.get("stage_settings", ()), 1)
    reasons = [f"Stage {number}: {settings['reason']}" for number, settings in stages if "reason" in settings]
    return "\n  ".join([f"Task {plan['task']}: {format_plan(plan)}{reason}", *format_scores(plan), *reasons])
