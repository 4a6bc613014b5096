"""Draw the three kinds of replay, for the README and docs/concepts.md."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.patches import Rectangle

from cl_replay import Concurrent, Context, Hybrid, Sequential
from cl_replay.replay import GivenDissimilar

STRATEGIES = {
    "Concurrent": Concurrent(),
    "Sequential": Sequential(),
    "Hybrid": Hybrid(similarity=GivenDissimilar([1])),
}
NEW = 3
COLOURS = ["#cfe3f5", "#f9d9a8", "#cfe3f5", "#1f5f9e"]


def main() -> None:
    figure, axes = plt.subplots(figsize=(7.2, 3.1), layout="constrained")
    for row, (name, strategy) in enumerate(STRATEGIES.items()):
        x, y = 0.0, -1.35 * row
        axes.text(-0.2, y + 0.35, name, ha="right", va="center", weight="bold")
        for number, stage in enumerate(strategy.plan(Context([1] * (NEW + 1))).stages, 1):
            start = x
            for task in sorted(stage, key=lambda task: task != NEW):
                width, text = (2.4, f"all of task {task}") if task == NEW else (1.1, f"kept of\ntask {task}")
                axes.add_patch(Rectangle((x, y), width, 0.7, facecolor=COLOURS[task], edgecolor="white"))
                colour = "white" if task == NEW else "black"
                axes.text(x + width / 2, y + 0.35, text, ha="center", va="center", color=colour, size=9)
                x += width
            axes.add_patch(Rectangle((start, y), x - start, 0.7, fill=False, edgecolor="black"))
            axes.text(start, y + 0.78, f"{number}. {'learn' if NEW in stage else 'review'}", size=9)
            x += 0.35
    axes.set(xlim=(-1.5, 6.9), ylim=(-2.8, 1.1))
    axes.set_axis_off()
    figure.savefig(Path(__file__).parent.parent / "docs" / "images" / "three-kinds.png", dpi=130)


if __name__ == "__main__":
    main()
