"""The default logger. Lightning's own CSV logger deletes its file when a run resumes."""

import csv
from itertools import chain
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from cl_replay.common.files import csv_columns, csv_text, write_text
from cl_replay.training.callbacks.run_folder import RunFolder


class CsvLog(Logger):
    """Appends to `metrics.csv` in a run's folder."""

    name = "csv"
    version = ""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder
        self._pending: list[dict[str, Any]] = []
        self._columns: list[str] = []

    @property
    def save_dir(self) -> str | None:
        return str(self.folder.path) if self.folder.path else None

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """`config.yaml` holds them."""

    @rank_zero_only
    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        self._pending.append({"step": step, **metrics})

    @rank_zero_only
    def save(self) -> None:
        if not self._pending or not self.folder.is_open:
            return
        path, rows = self.folder.file("metrics.csv"), self._pending
        self._pending = []
        if set(chain(*rows)).issubset(self._columns):
            with path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns, lineterminator="\n").writerows(rows)
            return
        # A new column has come. Only whole lines are kept: a kill may have cut the last one short.
        earlier = csv.DictReader(path.read_text("utf-8").split("\n")[:-1] if path.exists() else [])
        rows = [*earlier, *rows]
        self._columns = csv_columns(rows)
        write_text(path, csv_text(rows))

    def finalize(self, status: str) -> None:
        # After a failure, these rows are from an epoch that a resume trains and logs again.
        if status == "success":
            self.save()
