"""Replay for continual learning.

This module exports the strategies and `ReplayLoop`, which need PyTorch but not Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = [
    "BalancedReview",
    "Concurrent",
    "Context",
    "CustomStage",
    "Finetune",
    "GDumb",
    "Hybrid",
    "Joint",
    "Plan",
    "RandomSplit",
    "ReplayLoop",
    "ReviewForgotten",
    "Scorecard",
    "Sequential",
    "Strategy",
]

if TYPE_CHECKING:
    from cl_replay.replay.loop.replay_loop import ReplayLoop
    from cl_replay.replay.loop.scorecard import Scorecard
    from cl_replay.replay.plan import Context, Plan, Strategy
    from cl_replay.replay.strategies import (
        BalancedReview,
        Concurrent,
        CustomStage,
        Finetune,
        GDumb,
        Hybrid,
        Joint,
        RandomSplit,
        ReviewForgotten,
        Sequential,
    )


def __getattr__(name: str) -> Any:
    # On first use, so that `cl-replay --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'cl_replay' has no attribute {name!r}")
    module = {"ReplayLoop": "loop.replay_loop", "Scorecard": "loop.scorecard"}.get(name, "strategies")
    return getattr(import_module(f"cl_replay.replay.{module}"), name)
