"""How a stage moves the weights: by an optimizer and a schedule of its own, and not in heads that it leaves out."""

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
    """Owns the schedule, because Lightning would count its epochs over the whole stream."""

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
        """For the `span` of the recipe's epochs, each of which has `steps`."""
        self.recipe, self._is_continued = recipe, span.stop < recipe.epochs
        self._slot = f"{kind} {recipe.optimizer}{' grouped' if len(groups) > 1 else ''}"
        saved, kept = self._interrupted, self._kept.pop(self._slot, None)
        if saved and "names" in saved:  # A part may have frozen some inside the stage.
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
        """A fused optimizer pairs numbers by their places in memory, which users' code may have changed."""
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
        """What `parameters` would be after a step with this gradient, which a copy of the optimizer takes."""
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
    """Weight decay and momentum move all rows of the layer. Idle rows, which get no gradient, are restored."""

    def __init__(self, heads: nn.Module, unused: Tensor) -> None:
        self.rows = unused.nonzero().flatten()
        self.parameters = [x for x in heads.parameters() if len(self.rows) and x.shape[:1] == unused.shape]
        # The bias if there is one, which is quickest to read.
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
        """`restore` for a look at the weights inside an epoch, which leaves training as it is."""
        drifted = self._values()
        self.restore()
        yield
        for parameter, values in zip(self.parameters, drifted, strict=True):
            parameter.data[self.rows] = values

    def _values(self) -> list[Tensor]:
        return [parameter.data[self.rows] for parameter in self.parameters]


def _skip(scheduler: LRScheduler, steps: int) -> None:
    """As if the loss had fallen all the while, for a schedule that watches it."""
    with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped.
        for step in range(steps):
            step_schedule(scheduler, 1 / (step + 1))


def _grown(value: Any, parameter: Tensor, key: str) -> Any:
    """A grown layer's new weights start with no momentum. Adafactor's factors have one row or one column."""
    if not isinstance(value, Tensor) or value.ndim != parameter.ndim or value.shape == parameter.shape:
        return value
    sizes = zip(value.shape, parameter.shape, strict=True)
    return grown(value, [1 if old == 1 and key.endswith("_var") else new for old, new in sizes])


def _laid_out_as(parameter: Tensor, value: Tensor) -> Tensor:
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
