"""Which tasks are trained together, and in what order."""

from cl_replay.replay.custom_stage import CustomStage
from cl_replay.replay.plan import Context, Plan, Strategy
from cl_replay.replay.strategies.balanced_review import BalancedReview
from cl_replay.replay.strategies.basic import Concurrent, Finetune, Joint, Sequential
from cl_replay.replay.strategies.gdumb import GDumb
from cl_replay.replay.strategies.hybrid import Hybrid, RandomSplit
from cl_replay.replay.strategies.review_forgotten import ReviewForgotten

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
    "ReviewForgotten",
    "Sequential",
    "Strategy",
]
