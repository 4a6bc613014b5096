"""Print the table of B0 Inc10 in the README and docs/results.md from the per-seed files."""

import argparse
from pathlib import Path

from cl_replay.experiments.runs import find_runs
from cl_replay.experiments.statistics import Variant, compare
from cl_replay.reporting.columns import spread
from cl_replay.results.metric_table import METRICS

ACC = METRICS["accuracy"][0]

RESULTS = Path(__file__).parent.parent / "results"
HEAD = """\
| method | seeds | last accuracy | average accuracy | parameters | training FLOPs |
|---|---:|---:|---:|---:|---:|"""
OURS = {
    "cifar100-b0-expand": "**`cifar100-b0-expand`**, which grows its network",
    "cifar100-b0": "**`cifar100-b0`**",
    "cifar100-b0-review": "`cifar100-b0` with a balanced review",
    "cifar100-b0-joint": "`cifar100-b0` on all data at once",
}
PYCIL = """\
| PyCIL's replay | | 41 | | 0.46M | 2.2e15 |
| PyCIL's iCaRL | | 49.5 | | 0.46M | 4.8e15 |
| PyCIL's BiC | | 51 | | 0.46M | |
| PyCIL's WA | | 52 | | 0.46M | 4.8e15 |
| PyCIL's DER, which grows its network | | 58.5 | | 4.6M | 1.2e16 |
| PyCIL's FOSTER | | 61.5 | | | |"""


def row(label: str, variant: Variant) -> str:
    found = variant.estimates
    last, average = (spread(found[key], ACC) for key in ("acc_pooled", "acc_incremental_pooled"))
    costs = f"{found['parameters'].mean / 1e6:.2f}M", f"{found['train_flops'].mean:.1e}".replace("+", "")
    return f"| {' | '.join([label, str(len(variant.runs)), last, average, *costs])} |"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(HEAD)
    for sweep, label in OURS.items():
        [comparison] = compare(find_runs([RESULTS / sweep])).comparisons
        print(row(label, comparison.variants[-1]))
    print(PYCIL)


if __name__ == "__main__":
    main()
