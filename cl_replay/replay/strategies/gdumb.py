"""From "GDumb: A Simple Approach that Questions Our Progress in Continual Learning"."""

from cl_replay.replay.plan import Context, Plan, Strategy


class GDumb(Strategy):
    """Stores the new task's share in the buffer, resets the weights, and trains on the memory alone."""

    from_scratch = True
    learns_in_turn = False

    def plan(self, context: Context) -> Plan:
        return Plan([], "from scratch, on the memory alone", memory_stages=[[context.task, *context.old]])
