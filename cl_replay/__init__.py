"""Replay for continual learning. These names need PyTorch alone."""

from typing import TYPE_CHECKING, Any

__all__ = ["Concurrent", "Context", "Finetune", "Hybrid", "Plan", "Sequential", "Strategy"]

if TYPE_CHECKING:
    from cl_replay.replay.plan import Context, Plan, Strategy
    from cl_replay.replay.strategies import Concurrent, Finetune, Hybrid, Sequential


def __getattr__(name: str) -> Any:
    # On first use, so that `cl-replay --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'cl_replay' has no attribute {name!r}")
    from cl_replay.replay import strategies

    return getattr(strategies, name)
