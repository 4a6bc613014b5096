"""Draw the figure of docs/language.md from results/."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from cl_replay.experiments.runs import find_runs
from cl_replay.experiments.statistics import compare
from cl_replay.reporting.panels import differences
from cl_replay.reporting.plots import draw_differences
from cl_replay.results.metric_table import metric_named

ROOT = Path(__file__).parent.parent
PANELS = [
    ("language-domains", "loss", "From scratch: five domains"),
    ("language-german", "loss", "distilgpt2: German"),
    ("language-german", "loss_wikipedia", "distilgpt2: Wikipedia, as stored"),
    ("language-german", "loss_maths", "distilgpt2: maths, never replayed"),
]

if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    figure = Figure(figsize=(11.5, 5.6), layout="constrained")
    for axes, (study, key, title) in zip(figure.subplots(2, 2).flat, PANELS, strict=True):
        [comparison] = compare(find_runs([ROOT / "results" / study])).comparisons
        marks = draw_differences(axes, differences(comparison, metric_named(key, comparison.metrics)))
        axes.set(title=title, xlabel=f"loss minus that of {comparison.baseline}; lower is better")
    figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(ROOT / "docs" / "images" / "language.png", dpi=120)
