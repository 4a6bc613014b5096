"""Reviews that are chosen while a task is being learned."""

from typing import Annotated

from cl_replay.replay.custom_stage import CustomStage
from cl_replay.replay.plan import Context, Plan, Strategy
from cl_replay.replay.similarity import Confidence
from cl_replay.settings.type_checks import PositiveInt, Range


class ReviewForgotten(Strategy):
    """Runs concurrent replay, but pauses at intervals to review the old tasks that are being forgotten.

    Args:
        checks: The number of equal parts into which the learning epochs are divided. The old tasks are measured
            after each part.
        drop: A task is reviewed if its `Confidence` has fallen by more than this since the new task arrived.

    Example:
        ```python
        from cl_replay import ReviewForgotten
        from cl_replay.training import Classifier

        model = Classifier(replay=ReviewForgotten(checks=3, drop=0.1))
        ```
    """

    def __init__(self, checks: PositiveInt = 3, drop: Annotated[float, Range(at_least=0, below=1)] = 0.1) -> None:
        self.checks, self.drop = checks, drop

    def plan(self, context: Context) -> Plan:
        if not context.scores(Confidence()):
            return Plan([[context.task]], "there is nothing to forget")
        return Plan(
            [self.learning_stage(context, 0)], "old tasks are replayed, and reviewed if they are being forgotten"
        )

    def next_stage(self, context: Context, plan: Plan) -> list[int] | None:
        if "Confidence" not in plan.scores:
            return None
        if context.task in plan.stages[-1]:
            before, now = plan.scores["Confidence"], context.scores(Confidence())
            if forgotten := [task for task in now if before[task] - now[task] > self.drop]:
                return forgotten
        done = sum(context.task in stage for stage in plan.stages)
        return self.learning_stage(context, done) if done < self.checks else None

    def learning_stage(self, context: Context, part: int) -> CustomStage:
        return CustomStage([context.task, *context.old], span=(part / self.checks, (part + 1) / self.checks))
