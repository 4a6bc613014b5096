"""Draw the figures of docs/results.md from results/."""

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cl_replay.experiments.runs import find_runs
from cl_replay.experiments.statistics import Comparison, compare
from cl_replay.reporting.panels import differences
from cl_replay.reporting.plots import draw_differences
from cl_replay.results.metric_table import METRICS

ROOT = Path(__file__).parent.parent
# Hybrid minus concurrent ACC in the papers, at full size.
PUBLISHED = {"clean": 69.92 - 68.43, "corrupted": 64.34 - 62.33, "table1": 59.720 - 58.933}


def comparisons(sweep: str) -> list[Comparison]:
    return compare(find_runs([ROOT / "results" / sweep])).comparisons


def draw(axes: Axes, comparison: Comparison, title: str, published: float | None) -> dict:
    """Returns the marks for the legend."""
    panel = differences(comparison, METRICS["accuracy"][0])
    marks = draw_differences(axes, panel)
    if published is not None:
        row = list(panel.series).index("hybrid")
        [marks["published, at full size"]] = axes.plot(published, row - 0.2, "D", color="C1", ms=5)
    axes.set(title=title, xlabel="ACC minus concurrent replay's, in points")
    return marks


def save(name: str, panels: list[tuple[Comparison, str, float | None]], same_rows: bool) -> None:
    figure, legend = Figure(figsize=(9, 3.2), layout="constrained"), {}
    for axes, panel in zip(figure.subplots(1, len(panels), sharex=True, sharey=same_rows), panels, strict=True):
        legend |= draw(axes, *panel)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(ROOT / "docs" / "images" / name, dpi=130)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    study = [(c, f"CIFAR-100 5 x 5, {c.condition}", PUBLISHED[c.condition]) for c in comparisons("cifar100-study")]
    save("cifar100-study.png", study, same_rows=True)
    [reviews], [table1] = comparisons("cifar100-reviews"), comparisons("table1-narrow")
    panels = [
        (reviews, "5 x 5 corrupted, split by texture", None),
        (table1, "10 tasks, 3 corrupted", PUBLISHED["table1"]),
    ]
    save("cifar100-hybrid.png", panels, same_rows=False)
