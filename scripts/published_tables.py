"""Print the online tables of docs/published.md from the per-seed files."""

import argparse
from pathlib import Path

from cl_replay.experiments.estimates import Estimate
from cl_replay.experiments.runs import find_runs
from cl_replay.experiments.statistics import Variant, compare
from cl_replay.reporting.columns import spread
from cl_replay.results.metric_table import METRICS

ACC = METRICS["accuracy"][0]

RESULTS = Path(__file__).parent.parent / "results"
MNIST = {
    "no replay": ("19.60", "94.94"),
    "ER 200": ("80.43", "97.86"),
    "ER 500": ("86.12", "99.04"),
    "DER++ 200": ("85.61", "98.76"),
    "DER++ 500": ("91.00", "98.94"),
    "A-GEM 500": ("46.66", "98.93"),
}
CLS_ER = {"CLS-ER 200": ("89.54", "97.97"), "CLS-ER 500": ("92.05", "98.95")}
PERMUTED = {"no replay": "40.70", "online EWC": "75.79", "SI": "65.86", "ER 500": "80.60", "DER++ 500": "88.21"}
CIFAR = {"ER 1000": ("11.2", "16.8"), "ER 2000": ("14.6", "20.9"), "MIR 1000": ("11.7", "16.4")}


def variants(sweep: str) -> dict[str, Variant]:
    [comparison] = compare(find_runs([RESULTS / sweep])).comparisons
    return {variant.name: variant for variant in comparison.variants}


def cell(ours: Estimate, published: str) -> str:
    return f"{spread(ours, ACC)} ({published})"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    found = variants("online-mnist") | variants("online-mnist-clser")
    print("| method and memory | class-IL | task-IL |\n|---|---|---|")
    for name, (class_il, task_il) in (MNIST | CLS_ER).items():
        ours = found[name].estimates
        print(f"| {name} | {cell(ours['acc'], class_il)} | {cell(ours['acc_task_il'], task_il)} |")
    found = variants("permuted-mnist")
    print("\n| method and memory | ACC |\n|---|---|")
    for name, published in PERMUTED.items():
        print(f"| {name} | {cell(found[name].estimates['acc'], published)} |")
    found = variants("online-cifar100")
    print("\n| method and memory | seeds | head | nearest mean |\n|---|---|---|---|")
    for name, (head, nearest) in CIFAR.items():
        by_head, by_mean = (found[each].estimates["acc"] for each in (name, f"{name} (NearestMean)"))
        print(f"| {name} | {len(by_head.values)} | {cell(by_head, head)} | {cell(by_mean, nearest)} |")
    ours = variants("online-cifar100-scr")["SCR 2000"].estimates["acc"]
    print("\n| method and memory | seeds | nearest mean |\n|---|---|---|")
    print(f"| SCR 2000 | {len(ours.values)} | {cell(ours, '32.8 ± 0.7')} |")


if __name__ == "__main__":
    main()
