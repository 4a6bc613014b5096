"""The balanced fine-tuning of "End-to-End Incremental Learning"."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cl_replay.replay.buffers import Buffer
from cl_replay.replay.plan import Context, Plan, Strategy
from cl_replay.replay.similarity import Similarity
from cl_replay.replay.strategies.basic import Concurrent


class BalancedReview(Strategy):
    """Follows another strategy, and then reviews the whole memory, including the new task's kept samples.

    The review is as balanced as the buffer is. The first task has no review, since there is nothing to balance.

    Args:
        strategy: The strategy that plans the stages before the review.

    Example:
        ```python
        from cl_replay import BalancedReview, Concurrent
        from cl_replay.replay import ClassBalanced
        from cl_replay.training import Classifier

        model = Classifier(replay=BalancedReview(Concurrent()), buffer=ClassBalanced(2000))
        ```
    """

    def __init__(self, strategy: Strategy = Concurrent()) -> None:
        self.strategy = strategy
        self.learns_in_turn = strategy.learns_in_turn
        self.from_scratch = strategy.from_scratch

    def plan(self, context: Context) -> Plan:
        plan = self.strategy.plan(context)
        if not context.old or not plan.trains:
            return plan
        stages = [*plan.memory_stages, [context.task, *context.old]]
        return replace(plan, memory_stages=stages, reason=f"{plan.reason}; then the whole memory is reviewed")

    def next_stage(self, context: Context, plan: Plan) -> list[int] | None:
        return self.strategy.next_stage(context, plan)

    @property
    def reacts(self) -> bool:
        return self.strategy.reacts

    def objectives(self) -> list[Any]:
        return self.strategy.objectives()

    def buffer_for(self, configured: Buffer) -> Buffer:
        return self.strategy.buffer_for(configured)

    def check(self, num_tasks: int) -> None:
        self.strategy.check(num_tasks)

    def similarities(self) -> list[Similarity | None]:
        return self.strategy.similarities()

    def notes(self, plans: Sequence[Plan]) -> list[str]:
        return [f"Apart from the balanced review: {note}" for note in self.strategy.notes(plans)]
