"""The default logger. Lightning's own CSV logger deletes its file when a run resumes."""

import csv
import io
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from cl_replay.files import write_text
from cl_replay.training.run_folder import RunFolder


class CsvLog(Logger, Callback):
    """Appends to `metrics.csv` in a run's folder. A trainer takes it as a logger and as a callback."""

    name = "csv"
    version = ""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder
        self._pending: list[dict[str, Any]] = []
        self._columns: list[str] = []
        self._expected: list[str] = []
        """Columns that will come later. Adding each as it came would rewrite the file after every task."""

    @property
    def save_dir(self) -> str | None:
        return str(self.folder.path) if self.folder.path else None

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        prefixes = map(pl_module.run_metrics.prefix_of, pl_module.readout_names)
        tasks = range(len(pl_module.stream.sizes))
        self._expected = [f"{prefix}{pl_module.measure}/task_{task}" for prefix in prefixes for task in tasks]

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
        if all(name in self._columns for row in rows for name in row):
            with path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerows(rows)
            return
        # Only whole lines: a kill may have cut the last one short.
        lines = path.read_text("utf-8").split("\n")[:-1] if path.exists() else []
        before = next(csv.reader([lines.pop(0)])) if lines else []
        self._columns = list(dict.fromkeys([*before, *(name for row in rows for name in row), *self._expected]))
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        # New columns come last, so the old lines need no parsing.
        text.writelines(f"{line}{',' * (len(self._columns) - len(before))}\r\n" for line in lines)
        writer.writerows(rows)
        write_text(path, text.getvalue())

    def finalize(self, status: str) -> None:
        # After a failure, these rows are from an epoch that a resume trains and logs again.
        if status == "success":
            self.save()
