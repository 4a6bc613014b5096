"""A new optimizer and schedule for each stage."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from cl_replay.replay.recipe import Recipe, step_schedule


class StageOptimizer:
    """Owns the schedule, because Lightning would count its epochs over the whole stream."""

    optimizer: Optimizer
    scheduler: LRScheduler

    def __init__(self) -> None:
        self.running = False
        self._kept: dict[str, Any] = {}
        self._interrupted: dict[str, Any] | None = None

    def start(self, kind: str, recipe: Recipe, groups: list[dict[str, Any]], steps: int, fuse: bool) -> None:
        self.recipe = recipe
        self._slot = f"{kind} {recipe.optimizer}" if len(groups) == 1 else f"{kind} {recipe.optimizer} grouped"
        self.optimizer = recipe.build_optimizer(groups, fuse)
        self.scheduler = recipe.build_scheduler(self.optimizer, steps)
        kept = self._kept.pop(self._slot, None)
        if self._interrupted:
            self.optimizer.load_state_dict(self._interrupted["optimizer"])
            self.scheduler.load_state_dict(self._interrupted["scheduler"])
        elif kept and recipe.keep_optimizer_state:
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": kept})
        self._interrupted = None
        self.running = True

    def advance_schedule(self, interval: str, loss: Any) -> None:
        if interval == self.recipe.scheduler_interval:
            step_schedule(self.scheduler, loss)

    def finish(self) -> None:
        if self.recipe.keep_optimizer_state:
            self._kept[self._slot] = self.optimizer.state_dict()["state"]
        self.running = False

    def forget(self) -> None:
        self._kept = {}

    def state_dict(self) -> dict[str, Any]:
        current = self._interrupted
        if self.running:
            current = {"optimizer": self.optimizer.state_dict(), "scheduler": self.scheduler.state_dict()}
        return {"kept": self._kept, "current": current}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept, self._interrupted, self.running = dict(state["kept"]), state["current"], False
