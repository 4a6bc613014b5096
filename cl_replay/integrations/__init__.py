"""Replay in other frameworks: a plugin for Avalanche, and `train_tasks` for Hugging Face's `Trainer`."""

import warnings
from typing import TYPE_CHECKING, Any

from cl_replay.integrations.huggingface import train_tasks

if TYPE_CHECKING:
    from cl_replay.integrations.avalanche_plugin import StrategyPlugin

__all__ = ["StrategyPlugin", "train_tasks"]


def __getattr__(name: str) -> Any:
    """Avalanche takes seconds to import, so only its users wait for it."""
    if name != "StrategyPlugin":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no QP solver found")  # Avalanche's, for methods that we never call.
        from cl_replay.integrations.avalanche_plugin import StrategyPlugin
    return StrategyPlugin
