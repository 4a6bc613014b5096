"""An analysis of linear tasks as text."""

import textwrap

from tabulate import tabulate

from cl_replay.linear.analysis import Row
from cl_replay.linear.theory import PARTS
from cl_replay.linear.thresholds import METRICS


def format_theory(row: Row) -> str:
    # Each line's label, and the keys of its figures with a place for the metric.
    keys = {row["form"]: "{}"} | {f"  {part.replace('_', ' ')}": f"{{}}_{part}" for part in PARTS}
    keys |= {f"simulated, {row.get('trials')} trials": "simulated_{}", "  standard error": "simulated_{}_se"}
    keys["the two cross at the gap"] = "crossing_gap_{}"
    figures = [
        [label, *(row[key.format(m)] for m in METRICS)]
        for label, key in keys.items()
        if key.format(METRICS[0]) in row
    ]
    header = [row["strategy"], "forgetting F", "generalization G"]
    lines = [tabulate(figures, header, "plain", floatfmt="z.6f", missingval="-", preserve_whitespace=True)]
    if "last_plan" in row:
        lines.append(textwrap.shorten(f"last plan: {row['last_plan']}", 200))
    return "\n".join([*lines, *(f"Note: {note}" for note in row["notes"])])
