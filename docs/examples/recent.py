from cl_replay import Context, Plan, Strategy


class Recent(Strategy):
    """The last two tasks join the new data, and older ones are reviewed."""

    def plan(self, context: Context) -> Plan:
        older, recent = context.old[:-2], context.old[-2:]
        reviews = [[task] for task in older]
        return Plan([[context.task, *recent], *reviews], "the last two tasks join in")
