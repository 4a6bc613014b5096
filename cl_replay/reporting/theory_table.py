"""An analysis of linear tasks as text."""

from typing import Any

from cl_replay.linear.thresholds import METRICS


def format_theory(report: dict[str, Any]) -> str:
    def line(name: str, values: dict[str, Any], suffix: str = "") -> str:
        cells = (values[metric + suffix] for metric in METRICS)
        return f"{name:<24}" + "".join(f"{'-' if x is None else f'{x + 0:.6f}':>18}" for x in cells)

    lines = [f"{report['strategy']:<24}{'forgetting F':>18}{'generalization G':>18}"]
    if "parts" in report:
        lines.append(line("exact" if report["form"] == "exact" else "published form", report))
        lines += [line(f"  {name.replace('_', ' ')}", part) for name, part in report["parts"].items()]
    if run := report.get("simulation"):
        lines += [line(f"simulated, {run['trials']} trials", run), line("  standard error", run, "_se")]
    if "plans" in report and len(report["plans"]) <= 20:
        lines.append(f"last plan: {report['last_plan']}")
    for kind, holds in report.get("memory_conditions", {}).items():
        lines.append(f"the condition for {kind.replace('_', ' ')} to help {'holds' if holds else 'does not hold'}")
    lines += [f"Note: {note}" for note in [*report["notes"], *({report["form"]} - {"exact"})]]
    if "versus" in report:
        lines += ["", format_theory(report["versus"])]
    if "crossing_gap" in report:
        lines += ["", line("they cross at the gap", report["crossing_gap"])]
    return "\n".join(lines)
