"""What a run sends to its loggers while it trains."""

from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from cl_replay.errors import require


@dataclass
class TrainingLog:
    """Writes straight to the loggers, since `self.log` would round the run's results and slow a small step."""

    trainer: Trainer
    _pending: dict[str, Any] = field(default_factory=dict)

    def later(self, name: str, value: Tensor | float) -> None:
        """Keeps a part's value until the next write, since reading it now would wait for the GPU."""
        require(name not in ("loss", "epoch_loss", "lr"), f"train/{name} is the run's own: log under another name")
        is_number = value.numel() == 1 if isinstance(value, Tensor) else hasattr(value, "__float__")
        require(is_number, f"log takes one number, and {name} is not one")
        self._pending[f"train/{name}"] = value.detach().clone() if isinstance(value, Tensor) else value

    def now(self, name: str, value: Tensor | float) -> None:
        self.later(name, value)
        self.write({})

    def write(self, values: dict[str, float]) -> None:
        values = values | {name: float(value) for name, value in self._pending.items()}
        self._pending.clear()
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})
        for logger in self.trainer.loggers:
            logger.log_metrics(values, step=self.trainer.global_step)
