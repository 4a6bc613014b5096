"""How a kind of stage is optimised."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, MultiStepLR, OneCycleLR, ReduceLROnPlateau

from cl_replay.errors import UsageError, require, require_choice
from cl_replay.replay.recipe import mixing
from cl_replay.replay.recipe.muon import ConvMuon
from cl_replay.settings.description import import_object
from cl_replay.settings.type_checks import Positive, PositiveInt, Range, check_argument


@dataclass(frozen=True)
class Recipe:
    """The settings with which a stage is trained. The defaults are for learning stages.

    They are those of "Replay Concurrently or Sequentially?".

    Args:
        epochs: The number of passes over the stage's data.
        batch_size: The number of samples in a batch, counting new and replayed ones, over all devices.
        optimizer: A name in `torch.optim`, `ConvMuon`, or a class path.
        lr: The learning rate at the start of each stage, or the peak of `OneCycleLR`.
        momentum: The momentum, which is passed only to optimizers that take it, such as SGD.
        weight_decay: The weight decay, which is passed only to optimizers that take it.
        optimizer_args: Any other arguments of the optimizer.
        keep_optimizer_state: Whether to carry the optimizer's state, such as momentum, over from the last stage of
            the same kind.
        decay_at: The learning rate is multiplied by `decay` after each of these numbers of epochs.
        decay: The factor for `decay_at`.
        scheduler: A name in `torch.optim.lr_scheduler` or a class path, which replaces `decay_at`.
        scheduler_args: The scheduler's arguments. `T_max` and `total_steps` default to the stage's length.
        scheduler_interval: Whether the scheduler steps after each epoch or after each optimizer step.
        mixing: How often replayed samples appear in an epoch. With `union` each appears once. With `repeat` they
            are repeated until they are about as many as the new samples. With `share` they fill a fixed part of
            every batch.
        memory_share: The fraction of each batch that is replayed, with `mixing="share"`.
        batch_norm: With `update`, BatchNorm trains as usual. With `frozen`, it uses its stored statistics and does
            not update them.
        backbone_lr: A separate learning rate for the backbone. `lr` then applies only to the heads.

    Example:
        ```python
        from cl_replay.replay import Recipe, ReviewRecipe
        from cl_replay.training import Classifier

        model = Classifier(learning=Recipe(epochs=10, optimizer="AdamW", lr=0.001), review=ReviewRecipe(epochs=2))
        ```
    """

    epochs: PositiveInt = 30
    batch_size: PositiveInt = 128
    optimizer: str = "SGD"
    lr: float = 0.05
    momentum: float = 0.9
    weight_decay: float = 1e-4
    optimizer_args: dict[str, Any] = field(default_factory=dict)
    keep_optimizer_state: bool = False
    decay_at: Annotated[tuple[int, ...], Range(above=0)] = (20,)
    decay: Positive = 0.1
    scheduler: str | None = None
    scheduler_args: dict[str, Any] = field(default_factory=dict)
    scheduler_interval: Literal["epoch", "step"] = "epoch"
    mixing: Literal["union", "repeat", "share"] = "union"
    memory_share: Annotated[float, Range(above=0, below=1)] = 0.5
    batch_norm: Literal["update", "frozen"] = "update"
    backbone_lr: Annotated[float | None, Range(at_least=0)] = None

    def __post_init__(self) -> None:
        for each in fields(Recipe):
            check_argument(Recipe, each.name, getattr(self, each.name))
        require(self.mixing != "share" or self.batch_size > 1, "mixing 'share' needs a batch_size above 1")
        if self.scheduler is None:
            unused = self.scheduler_args or self.scheduler_interval == "step"
            require(not unused, "scheduler_args and scheduler_interval need a scheduler")

    def check(self, name: str) -> None:
        """Builds the optimizer and the scheduler once, so that a mistake shows before training."""
        try:
            self.build_scheduler(self.build_optimizer([nn.Parameter(torch.zeros(1, 1))]), steps_per_epoch=10)
        except (TypeError, ValueError, KeyError) as error:
            raise UsageError(f"{name}: {error}") from error

    def notes(self, name: str) -> list[str]:
        """Returns a warning for each setting that the user changed but that the scheduler overrides."""
        if self.scheduler is None:
            return []
        notes, default, given = [], type(self)(), self.scheduler_args
        rates = [given[key] for key in _RATES & given.keys()]
        if rates and self.backbone_lr is None and self.lr not in (default.lr, *rates):
            notes.append(f"{name}.lr has no effect, because scheduler_args sets the rate.")
        can_cycle = _accepted(_scheduler_class(self.scheduler), cycle_momentum=True)
        if can_cycle and given.get("cycle_momentum", True) and self.momentum != default.momentum:
            notes.append(f"{name}.momentum has no effect until scheduler_args sets cycle_momentum to false.")
        return notes

    def batches(self, new: int, memory: int, rng: torch.Generator) -> list[Tensor]:
        """Returns the batches of one epoch as row numbers, where the `new` samples are numbered first."""
        if self.mixing == "share" and new and memory:
            return mixing.share(new, memory, self.batch_size, rng, self.memory_share)
        repeats = max(1, new // memory) if self.mixing == "repeat" and memory else 1
        return mixing.shuffled(new, memory, self.batch_size, rng, repeats)

    def build_optimizer(self, parameters: Iterable[Any], fuse: bool = False) -> Optimizer:
        cls = _find("optimizer", self.optimizer, {**vars(torch.optim), "ConvMuon": ConvMuon}, Optimizer)
        arguments = _accepted(cls, momentum=self.momentum, weight_decay=self.weight_decay)
        if fuse and cls in _FUSABLE and not self.optimizer_args.keys() & {"foreach", "dampening"}:
            arguments["fused"] = True
        optimizer = cls(parameters, **{"lr": self.lr, **arguments, **self.optimizer_args})
        if cls is torch.optim.SGD and "fused" in arguments and optimizer.defaults["momentum"]:
            # Fused SGD crashes on a parameter whose first gradient comes late. Zeros give the same steps.
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def build_scheduler(self, optimizer: Optimizer, steps_per_epoch: int) -> LRScheduler:
        if self.scheduler is None:
            return MultiStepLR(optimizer, self.decay_at, self.decay)
        cls, groups = _scheduler_class(self.scheduler), optimizer.param_groups
        length = self.epochs * (steps_per_epoch if self.scheduler_interval == "step" else 1)
        arguments = _accepted(cls, T_max=length, total_steps=length) | self.scheduler_args
        if cls is OneCycleLR:
            arguments.setdefault("max_lr", self.lr)
        # Schedules that set the rate outright would give the backbone that of the heads.
        for name in _RATES & arguments.keys():
            if len(groups) > 1 and not isinstance(arguments[name], list):
                arguments[name] = [arguments[name] * group["lr"] / self.lr for group in groups]
        return cls(optimizer, **arguments)


@dataclass(frozen=True)
class ReviewRecipe(Recipe):
    """A `Recipe` with defaults for reviews: a smaller batch, a much lower learning rate and frozen BatchNorm.

    It takes the same arguments as `Recipe`.
    """

    batch_size: PositiveInt = 64
    lr: float = 0.001
    weight_decay: float = 1e-3
    decay_at: Annotated[tuple[int, ...], Range(above=0)] = (12, 24)
    batch_norm: Literal["update", "frozen"] = "frozen"


def step_schedule(scheduler: LRScheduler, loss: Any) -> None:
    if isinstance(scheduler, ReduceLROnPlateau):
        scheduler.step(float(loss))
    else:
        scheduler.step()


_FUSABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_RATES = {"max_lr", "base_lr"}


def _accepted(cls: type, **offered: Any) -> dict[str, Any]:
    """Those of the offered arguments that the class takes."""
    return {name: offered[name] for name in inspect.signature(cls).parameters if name in offered}


def _scheduler_class(name: str) -> Any:
    return _find("scheduler", name, vars(torch.optim.lr_scheduler), LRScheduler)


def _find(setting: str, name: str, members: dict[str, Any], base: type) -> Any:
    if "." in name:
        return import_object(setting, name)
    known = {
        key.lower(): value
        for key, value in members.items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }
    require_choice(setting, name.lower(), known)
    return known[name.lower()]
