"""A W&B workspace for the values that `WandbLog` sends."""

import os
from collections.abc import Sequence
from typing import Any

from cl_replay.errors import UsageError, require
from cl_replay.reporting.wandb_log import PROJECT, STEP
from cl_replay.results.metric_table import NAMED_METRICS, NEXT, own_metrics, stored_metrics

LOGGED_BY_PARTS = r"^train/(?!(loss|epoch_loss|lr)$).+"


def build_workspace(
    entity: str,
    project: str | None = None,
    tasks: int = 10,
    scenario: str = "task",
    readouts: Sequence[str] = (),
    anytime: bool = False,
    linear: bool = False,
    metrics: Sequence[str] = (),
    logged: Sequence[str] = (),
    measure: str = "accuracy",
) -> Any:
    """Builds the W&B view, without saving it. The arguments are the flags of `cl-replay workspace`."""
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError as error:
        raise UsageError(
            "this needs wandb-workspaces: pip install '.[workspace]' in a clone of cl_replay"
        ) from error

    def by_readout(name: str) -> list[Any]:
        return [name, *(f"{readout}/{name}" for readout in readouts)]

    def lines(axis: str, titles: dict[str, str]) -> list[Any]:
        return [
            panels.LinePlot(
                title=title,
                x=axis,
                y=by_readout(name) if axis == "task" else [name],
                groupby_aggfunc="mean",
                groupby_rangefunc="stddev",
            )
            for name, title in titles.items()
        ]

    if measure == "accuracy":
        measure = "error" if linear else measure
        # A capital letter marks a torchmetrics class. Whether higher is better does not matter to a panel.
        asked = {name: True for name in metrics if name in NAMED_METRICS or name[:1].isupper()}
        known = [metric for metric in stored_metrics(measure, scenario, anytime, asked) if metric != NEXT]
    else:
        require(not linear, "--linear has its own measure: leave out --measure")
        known = own_metrics(measure, True)
    titles = {m.key: m.title or m.label for m in known if m.stored and m.is_shown_in(scenario)}
    titles |= {name: name for name in metrics if name not in titles}
    sections = {
        "After each task": lines("task", titles),
        "Final values": [panels.BarPlot(title=title, metrics=by_readout(name)) for name, title in titles.items()],
        "Each task": lines("task", {f"{measure}/task_{task}": f"Task {task}" for task in range(tasks)}),
        "Matrix and plans": [panels.WeavePanelSummaryTable(table_name=name) for name in ("matrix", "plans")],
        "Training": lines(STEP, {"train/epoch_loss": "Loss of an epoch", "train/loss": "Loss", "train/lr": "Rate"}),
    }
    sections["Training"] += lines(STEP, {f"train/{name.removeprefix('train/')}": name for name in logged})
    sections["Training"].append(panels.LinePlot(title="All that parts log", x=STEP, metric_regex=LOGGED_BY_PARTS))
    if anytime:
        sections["Inside tasks"] = lines(STEP, {"anytime/acc": "Tasks so far", "anytime/acc_old": "Old tasks"})
    return workspaces.Workspace(
        entity=entity,
        project=project or os.environ.get("WANDB_PROJECT", PROJECT),
        name="Replay",
        sections=[workspaces.Section(name=name, panels=shown, is_open=True) for name, shown in sections.items()],
        runset_settings=workspaces.RunsetSettings(groupby=[workspaces.Metric("Group")]),
    )
