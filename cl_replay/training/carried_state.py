"""What passes from one `Trainer.fit` to the next: the weights must, and the state of other objects must not."""

import warnings
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cl_replay.errors import require

_first_seen = WeakIdKeyDictionary()


class KeepWeights(Callback):
    """Layers that the module builds anew in `setup` or `configure_model` get the weights that they had."""

    def __init__(self, module: LightningModule) -> None:
        self.before = module.state_dict(keep_vars=True)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        for name, now in module.state_dict(keep_vars=True).items():
            before = self.before.get(name, now)
            if before is not now and isinstance(now, Tensor) and before.shape == now.shape:
                now.data.copy_(before)

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_fit_start(trainer, module)


class RefuseCarriedState(Callback):
    """Refuses a callback, plugin, optimizer or scheduler whose state an earlier fit has changed."""

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        built_in: dict[str, list[Any]] = {
            "trainer(stage), with any list or strategy it is in": [*trainer.callbacks, trainer.precision_plugin],  # type: ignore[attr-defined]
            "configure_optimizers": [*trainer.optimizers, *schedulers],
        }
        for maker, objects in built_in.items():
            for each in objects:
                state, attributes = repr(each.state_dict()), _own_attributes(each)
                first_state, first_attributes = _first_seen.setdefault(each, (state, attributes))
                message = f"{type(each).__name__} carries state from an earlier stage: build it inside {maker}"
                require(state == first_state, message)
                if attributes != first_attributes:  # These may be a mere record, which is meant to grow.
                    warnings.warn(f"{message}, unless that is meant", stacklevel=1)


def _own_attributes(each: Any) -> str:
    """The attributes of a user's callback, which may hold state that its `state_dict` leaves out."""
    if not isinstance(each, Callback) or type(each).__module__.startswith("lightning."):
        return ""
    return repr({name: value for name, value in vars(each).items() if not callable(value)})
