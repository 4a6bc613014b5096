"""A W&B workspace for the values that `WandbLog` sends."""

from typing import Any

from cl_replay.errors import UsageError
from cl_replay.reporting.wandb_log import STEP

PANELS = {
    "accuracy": {"acc": "ACC", "bwt": "BWT", "bwt_final": "Final BWT", "forgetting": "Forgetting"},
    "error": {"generalization": "Generalization error G", "forgetting": "Forgetting F"},
}


def build_workspace(entity: str, project: str, tasks: int, measure: str = "accuracy") -> Any:
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError as error:
        raise UsageError(
            "this needs wandb-workspaces: pip install '.[workspace]' in a clone of cl_replay"
        ) from error

    def lines(axis: str, titles: dict[str, str]) -> list[Any]:
        return [
            panels.LinePlot(title=title, x=axis, y=[name], groupby_aggfunc="mean", groupby_rangefunc="stddev")
            for name, title in titles.items()
        ]

    sections = {
        "After each task": lines("task", PANELS[measure]),
        "Final values": [panels.BarPlot(title=title, metrics=[name]) for name, title in PANELS[measure].items()],
        "Each task": lines("task", {f"{measure}/task_{task}": f"Task {task}" for task in range(tasks)}),
        "Matrix and plans": [panels.WeavePanelSummaryTable(table_name=name) for name in ("matrix", "plans")],
        "Training": lines(STEP, {"train/epoch_loss": "Loss of an epoch", "train/loss": "Loss", "train/lr": "Rate"}),
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="Replay",
        sections=[workspaces.Section(name=name, panels=shown, is_open=True) for name, shown in sections.items()],
        runset_settings=workspaces.RunsetSettings(groupby=[workspaces.Metric("Group")]),
    )
