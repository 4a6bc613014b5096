"""Replay for continual learning. This import needs PyTorch alone."""

from cl_replay.replay.plan import Context, Plan, Strategy
from cl_replay.replay.strategies import Concurrent, Finetune, Hybrid, Sequential

__all__ = ["Concurrent", "Context", "Finetune", "Hybrid", "Plan", "Sequential", "Strategy"]
