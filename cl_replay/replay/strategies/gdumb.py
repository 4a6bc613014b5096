"""From "GDumb: A Simple Approach that Questions Our Progress in Continual Learning"."""

from cl_replay.replay.plan import Context, Plan, Strategy


class GDumb(Strategy):
    """Store the new task's share, then train from the initial weights on the memory alone."""

    from_scratch = True
    learns_in_turn = False

    def plan(self, context: Context) -> Plan:
        return Plan([], "from scratch, on the memory alone", memory_stages=[[context.task, *context.old]])
