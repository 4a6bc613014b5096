"""Draw the map of when a review pays, and print the table of its linear part with the exact theory beside it."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure, SubFigure

from cl_replay import Concurrent, Hybrid, Sequential
from cl_replay.experiments.runs import find_runs
from cl_replay.experiments.statistics import Comparison, compare
from cl_replay.linear import Clustered, Problem, expected_errors
from cl_replay.replay import GivenDissimilar, PerClass
from cl_replay.reporting.panels import differences
from cl_replay.reporting.plots import draw_differences
from cl_replay.results.metric_table import METRICS

ROOT = Path(__file__).parent.parent
G, ACC = METRICS["error"][0], METRICS["accuracy"][0]
NETWORKS = {
    "cifar100-map-class": "without task labels",
    "cifar100-map-task": "with task labels and distillation",
}
PLANS = {
    "concurrent": Concurrent(),
    "sequential": Sequential(),
    "hybrid": Hybrid(GivenDissimilar([1])),
    "outlier first": Hybrid(GivenDissimilar([1]), reviews="first"),
    "outlier never": Hybrid(GivenDissimilar([1]), reviews="never"),
}


def unexplained_shares() -> dict[int, float]:
    """For each number of features, the error that least squares would leave with endless data."""
    shares = {}
    for record in find_runs([ROOT / "results" / "linear-mnist-floor"]).records:
        data = record.results["settings"]["data"]["init_args"]
        features, samples = data["random_features"], data["samples"]
        shares[features] = record.results[G.key] * (samples - features - 1) / (samples - 1)
    return shares


def predictions(comparison: Comparison, shares: dict[int, float]) -> dict[str, float]:
    """Each plan's expected G on Gaussian tasks of the same sizes, signal and noise."""
    settings = next(iter(comparison.variants[0].runs.values()))["settings"]
    data, kept = settings["data"]["init_args"], settings["model"]["init_args"]["buffer"]["init_args"]["samples"]
    noise = shares[data["random_features"]]
    signal = 1 - noise  # The targets are +1 or -1.
    # The theory's true vectors have length 1, so opposite ones have a gap of 4. It measures G without the noise.
    truths = Clustered(data["outliers"], gap=0, outlier_gap=4 * data["flipped"] / 10)
    problem = Problem(data["num_tasks"], data["random_features"], data["samples"], (noise / signal) ** 0.5, truths)
    return {
        name: noise + signal * expected_errors(plan, PerClass(kept), problem).generalization
        for name, plan in PLANS.items()
    }


def cells() -> list[tuple[Comparison, dict[str, float]]]:
    shares, report = unexplained_shares(), compare(find_runs([ROOT / "results" / "linear-mnist"]))
    return [(comparison, predictions(comparison, shares)) for comparison in report.comparisons]


def table() -> str:
    rows = []
    for comparison, theory in cells():
        base = theory["concurrent"]
        row = [comparison.condition, f"{comparison.variants[0].estimates[G.key].mean:.3f} (*{base:.3f}*)"]
        changes = differences(comparison, G).series
        for name, series in changes.items():
            predicted = f" (*{theory[name] - base:+.3f}*)" if name in theory else ""
            row.append(f"{series[None].mean:+.3f} ± {series[None].margin:.3f}{predicted}")
        rows.append(row)
    header = ["", "concurrent, G", *(f"Δ {name}" for name in changes)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---", *["---:"] * (len(header) - 1)], *rows])


def draw_linear(part: SubFigure) -> dict:
    """Returns the marks for the legend."""
    part.suptitle(
        "Linear regression on MNIST: error minus concurrent replay's. Left of 0 is better.", weight="bold"
    )
    for axes, (comparison, theory) in zip(part.subplots(2, 3, sharey=True).flat, cells(), strict=True):
        panel = differences(comparison, G)
        marks = draw_differences(axes, panel)
        for row, name in enumerate(panel.series):
            if name in theory:
                change = theory[name] - theory["concurrent"]
                [marks["exact theory"]] = axes.plot(change, row - 0.25, "D", color="C1", ms=5)
        axes.set(title=comparison.condition, xlabel="")
    return marks


def draw_networks(part: SubFigure) -> None:
    part.suptitle(
        "ResNet-18 on CIFAR-100: points of ACC over concurrent replay. Right of 0 is better.", weight="bold"
    )
    for axes, (sweep, title) in zip(part.subplots(1, 2), NETWORKS.items(), strict=True):
        [comparison] = compare(find_runs([ROOT / "results" / sweep])).comparisons
        draw_differences(axes, differences(comparison, ACC))
        axes.set(title=title, xlabel="")


def draw() -> None:
    figure = Figure(figsize=(10, 8), layout="constrained")
    linear, networks = figure.subfigures(2, 1, height_ratios=[5, 3], hspace=0.04)
    legend = draw_linear(linear)
    draw_networks(networks)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(ROOT / "docs" / "images" / "review-map.png", dpi=110)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(table())
    draw()
