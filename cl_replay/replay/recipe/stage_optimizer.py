"""The optimizer and the schedule of a stage, and the protection of the heads that the stage does not train."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves

from cl_replay.errors import require
from cl_replay.replay.initial_weights import grown
from cl_replay.replay.recipe import Recipe, step_schedule

Parameters = dict[str, nn.Parameter]


class StageOptimizer:
    """Builds a new optimizer and scheduler for each stage, and saves and restores their state.

    It steps the scheduler itself, because Lightning would count the epochs of the whole stream.
    """

    optimizer: Optimizer
    scheduler: LRScheduler

    def __init__(self) -> None:
        self.running = False
        self._kept: dict[str, dict[Any, Any]] = {}
        """For each kind of stage, each parameter's state by its name, or by its number in the optimizer."""
        self._interrupted: dict[str, Any] | None = None

    def start(
        self,
        kind: str,
        recipe: Recipe,
        groups: list[dict[str, Any]],
        by_name: Parameters,
        steps: int,
        fuse: bool,
        span: range,
    ) -> None:
        """Begins or resumes a stage that trains the `span` of the recipe's epochs, with `steps` in each epoch."""
        self.recipe, self._is_continued = recipe, span.stop < recipe.epochs
        self._slot = f"{kind} {recipe.optimizer}{' grouped' if len(groups) > 1 else ''}"
        saved, kept = self._interrupted, self._kept.pop(self._slot, None)
        if saved and "names" in saved:  # A part may have frozen parameters since the stage began.
            for group, of_group in zip(groups, saved["names"], strict=True):
                group["params"] = [by_name[name] for name in of_group]
        names = {parameter: name for name, parameter in by_name.items()}
        self._names = [[names[parameter] for parameter in group["params"]] for group in groups]
        optimizer = self.optimizer = recipe.build_optimizer(groups, fuse)
        self.scheduler = recipe.build_scheduler(optimizer, steps)
        if saved:
            optimizer.load_state_dict(saved["optimizer"])
            self.scheduler.load_state_dict(saved["scheduler"])
        elif span.start:
            _skip(self.scheduler, span.start * (steps if recipe.scheduler_interval == "step" else 1))
        if kept and not saved and (recipe.keep_optimizer_state or span.start):
            fresh = optimizer.state_dict()
            for number, name in enumerate(chain(*self._names)):
                if state := kept.get(name, kept.get(number)):
                    fresh["state"][number] = {key: _grown(x, by_name[name], key) for key, x in state.items()}
            optimizer.load_state_dict(fresh)
        self.running = True
        self._strides: dict[Tensor, tuple[int, ...]] = {}

    @property
    def lr(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def match_layouts(self) -> None:
        """Gives each gradient and each state the same memory layout as its parameter.

        A fused optimizer pairs their numbers by position in memory, and a user's code may have changed a layout.
        """
        for group in self.optimizer.param_groups if self.optimizer.defaults.get("fused") else ():
            for parameter in group["params"]:
                strides = parameter.stride()
                if parameter.grad is not None and parameter.grad.stride() != strides:
                    parameter.grad = _laid_out_as(parameter, parameter.grad)
                if self._strides.get(parameter) != strides:
                    self._strides[parameter], state = strides, self.optimizer.state.get(parameter, {})
                    for name, value in state.items():
                        if isinstance(value, Tensor) and value.ndim > 1:
                            state[name] = _laid_out_as(parameter, value)

    def stepped(
        self, parameters: list[nn.Parameter], gradient: list[Tensor], clip: Callable[[Optimizer], None]
    ) -> list[Tensor]:
        """Returns what `parameters` would be after a step with this gradient. A copy of the optimizer takes it."""
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        require(
            closure is None or closure.default is None,
            f"{self.recipe.optimizer} cannot take a virtual step, since it runs the batch again: use another",
        )
        held = tree_leaves([self.optimizer.param_groups, list(self.optimizer.state.values()), parameters])
        copies: dict[int, Any] = {id(each): each.detach().clone() for each in held if isinstance(each, Tensor)}
        trial = copy.deepcopy(self.optimizer, copies)
        ahead = [copies[id(each)] for each in parameters]
        for parameter, its_gradient in zip(ahead, gradient, strict=True):
            parameter.grad = _laid_out_as(parameter, its_gradient)
        clip(trial)
        trial.step()
        return ahead

    def end_step(self, loss: Any) -> None:
        if self.recipe.scheduler_interval == "step":
            step_schedule(self.scheduler, loss)

    def end_epoch(self, loss: float) -> None:
        if self.recipe.scheduler_interval == "epoch":
            step_schedule(self.scheduler, loss)
        if self.recipe.keep_optimizer_state or self._is_continued:
            names = list(chain(*self._names))
            self._kept[self._slot] = {names[n]: state for n, state in self.optimizer.state_dict()["state"].items()}

    def finish(self) -> None:
        self.running, self._interrupted = False, None

    def forget(self) -> None:
        self._kept = {}

    def state_dict(self) -> dict[str, Any]:
        current = self._interrupted
        if self.running:
            current = {
                "optimizer": self.optimizer.state_dict(),
                "scheduler": self.scheduler.state_dict(),
                "names": self._names,
            }
        return {"kept": self._kept, "current": current}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept, self._interrupted, self.running = dict(state["kept"]), state["current"], False


class IdleHeads:
    """Keeps the heads of tasks that are not in a stage from changing.

    All heads are rows of one layer, so weight decay and momentum move them even when they get no gradient. This
    class remembers those rows, and restores each one that no gradient has reached.
    """

    def __init__(self, heads: nn.Module, unused: Tensor) -> None:
        self.rows = unused.nonzero().flatten()
        self.parameters = [x for x in heads.parameters() if len(self.rows) and x.shape[:1] == unused.shape]
        # The smallest parameter, usually the bias, shows most cheaply which rows have had a gradient.
        self.witness = min((x for x in self.parameters if x.requires_grad), key=Tensor.numel, default=None)
        self.before = self._values()
        self.trained = torch.zeros_like(unused)

    def note_gradient(self) -> None:
        if self.witness is not None and (gradient := self.witness.grad) is not None:
            self.trained.logical_or_(gradient if gradient.ndim == 1 else gradient.flatten(1).any(1))

    def restore(self) -> None:
        trained = self.trained[self.rows]
        for parameter, before in zip(self.parameters, self.before, strict=True):
            is_trained = trained.view(-1, *[1] * (before.ndim - 1))
            parameter.data[self.rows] = parameter.data[self.rows].where(is_trained, before)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Restores the rows temporarily, so that an evaluation inside an epoch does not affect training."""
        drifted = self._values()
        self.restore()
        yield
        for parameter, values in zip(self.parameters, drifted, strict=True):
            parameter.data[self.rows] = values

    def _values(self) -> list[Tensor]:
        return [parameter.data[self.rows] for parameter in self.parameters]


def _skip(scheduler: LRScheduler, steps: int) -> None:
    """Advances a scheduler by some steps. One that watches the loss is told that the loss kept falling."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that the optimizer has not stepped.
        for step in range(steps):
            step_schedule(scheduler, 1 / (step + 1))


def _grown(value: Any, parameter: Tensor, key: str) -> Any:
    """Pads an optimizer's state with zeros when its parameter has grown.

    Adafactor's factors have a single row or column, and keep that shape.
    """
    if not isinstance(value, Tensor) or value.ndim != parameter.ndim or value.shape == parameter.shape:
        return value
    sizes = zip(value.shape, parameter.shape, strict=True)
    return grown(value, [1 if old == 1 and key.endswith("_var") else new for old, new in sizes])


def _laid_out_as(parameter: Tensor, value: Tensor) -> Tensor:
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
