"""The two bounds, and the two pure ways to replay."""

from cl_replay.errors import require
from cl_replay.replay.buffers import Buffer, Everything
from cl_replay.replay.orders import OldestFirst, ReviewOrder
from cl_replay.replay.plan import Context, Plan, Strategy
from cl_replay.replay.similarity import Similarity


class Finetune(Strategy):
    """No replay."""

    replays = False

    def plan(self, context: Context) -> Plan:
        return Plan([[context.task]], "no replay")


class Joint(Strategy):
    """The upper bound: wait for the last task, then train once on all data of all tasks, whatever the buffer."""

    learns_in_turn = False

    def plan(self, context: Context) -> Plan:
        require(context.num_tasks, "Joint must know the last task, which this loop does not: train on all data")
        if context.task + 1 != context.num_tasks:
            return Plan([], "joint training waits for the last task")
        return Plan([[context.task, *context.old]], "all data at once")

    def buffer_for(self, configured: Buffer) -> Buffer:
        return Everything()


class Concurrent(Strategy):
    """Train on the new data and the whole memory together."""

    def plan(self, context: Context) -> Plan:
        return Plan([[context.task, *context.old]], "all memory joins the new data")


class Sequential(Strategy):
    """Train on the new data alone, then review each old task alone.

    Args:
        order: The order of the reviews.
    """

    def __init__(self, order: ReviewOrder = OldestFirst()) -> None:
        self.order = order

    def plan(self, context: Context) -> Plan:
        reviews = [[task] for task in self.order.arrange(context.old, context)]
        return Plan([[context.task], *reviews], "each old task is reviewed alone")

    def similarities(self) -> list[Similarity | None]:
        return self.order.similarities()
