"""Which tasks are trained together, and in what order."""

from cl_replay.replay.plan import Context, Plan, Strategy
from cl_replay.replay.strategies.balanced_review import BalancedReview
from cl_replay.replay.strategies.basic import Concurrent, Finetune, Joint, Sequential
from cl_replay.replay.strategies.gdumb import GDumb
from cl_replay.replay.strategies.hybrid import Hybrid, RandomSplit

__all__ = [
    "BalancedReview",
    "Concurrent",
    "Context",
    "Finetune",
    "GDumb",
    "Hybrid",
    "Joint",
    "Plan",
    "RandomSplit",
    "Sequential",
    "Strategy",
]
