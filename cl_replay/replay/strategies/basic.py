"""Concurrent and sequential replay, and the lower and upper bounds to compare them with."""

from cl_replay.errors import require
from cl_replay.replay.buffers import Buffer, Everything
from cl_replay.replay.orders import OldestFirst, ReviewOrder
from cl_replay.replay.plan import Context, Plan, Strategy
from cl_replay.replay.similarity import Similarity


class Finetune(Strategy):
    """Trains on the new task alone, with no replay. The buffer is still filled, for parts that use it."""

    replays = False

    def plan(self, context: Context) -> Plan:
        return Plan([[context.task]], "no replay")


class Joint(Strategy):
    """Waits for the last task, and then trains once on all data of all tasks. This is the upper bound.

    It keeps all data, whichever buffer the run names.
    """

    learns_in_turn = False

    def plan(self, context: Context) -> Plan:
        require(context.num_tasks, "Joint must know the last task, which this loop does not: train on all data")
        if context.task + 1 != context.num_tasks:
            return Plan([], "joint training waits for the last task")
        return Plan([[context.task, *context.old]], "all data at once")

    def buffer_for(self, configured: Buffer) -> Buffer:
        return Everything()


class Concurrent(Strategy):
    """Trains on the new task and the whole memory together, which is ordinary experience replay.

    Example:
        ```python
        from cl_replay import Concurrent
        from cl_replay.training import Classifier

        model = Classifier(replay=Concurrent())
        ```
    """

    def plan(self, context: Context) -> Plan:
        return Plan([[context.task, *context.old]], "all memory joins the new data")


class Sequential(Strategy):
    """Trains on the new task alone, and then reviews each old task in a stage of its own.

    Args:
        order: The order of the reviews.

    Example:
        ```python
        from cl_replay import Sequential
        from cl_replay.replay import NewestFirst
        from cl_replay.training import Classifier

        model = Classifier(replay=Sequential(order=NewestFirst()))
        ```
    """

    def __init__(self, order: ReviewOrder = OldestFirst()) -> None:
        self.order = order

    def plan(self, context: Context) -> Plan:
        reviews = [[task] for task in self.order.arrange(context.old, context)]
        return Plan([[context.task], *reviews], "each old task is reviewed alone")

    def similarities(self) -> list[Similarity | None]:
        return self.order.similarities()
