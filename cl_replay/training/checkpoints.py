"""Writing, reading and checking checkpoints."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from cl_replay.errors import UsageError, require
from cl_replay.files import atomic_file
from cl_replay.settings import differences, without_added_defaults

FORMAT = 2
KEY = "cl_replay"
CONFIG = "cl_replay_config"
FORK_POINT = "cl_replay_fork_point"
FORK_MAY_CHANGE = ("model.replay", "model.learning", "model.review", "model.reestimate_batch_norm")


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes in the temporary folder, from which a move may not be atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # Through memory, because torch.save turns a full disk into an error that does not say so.
        content = io.BytesIO()
        torch.save(checkpoint, content)
        with atomic_file(Path(path)) as file:
            file.write(content.getbuffer())

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        return read_checkpoint(path)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    path = Path(path).expanduser()
    require(path.is_file(), f"there is no checkpoint file at {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()  # torch.load does not check the checksums
    except zipfile.BadZipFile as error:
        raise UsageError(f"{path} is truncated, or is not a checkpoint") from error
    require(damaged is None, f"{path} is damaged: its checksums do not match")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise UsageError(f"{path} is not a cl_replay checkpoint: it does not load as plain data") from error
    require(isinstance(checkpoint, dict) and KEY in checkpoint, f"{path} is not a cl_replay checkpoint")
    version = checkpoint[KEY]["format"]
    require(version <= FORMAT, f"{path} has format {version}, from a later cl_replay; this one reads {FORMAT}")
    return checkpoint


def upgrade(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Our part of a checkpoint, in today's format."""
    saved = checkpoint[KEY]
    if saved["format"] == 1:
        saved = _from_format_1(saved)
    return saved


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """It had a field for DER++'s logits and one for Distillation's answers, which are now columns."""
    stored = {
        task: (kept, {"stored": x}) for task, (kept, x) in enumerate(saved.get("stored_logits", [])) if len(x)
    }
    recorded, kept = {}, saved["memory"]["kept"]
    for task, answers in (saved.get("teacher") or {"recorded": {}})["recorded"].items():
        recorded[task] = (kept[task] if task < len(kept) else torch.arange(len(answers)), {"recorded": answers})
    method = {"states": {}, "fitted": {}, "stored_columns": stored, "task_columns": recorded, "teacher": None}
    return {**saved, "initial_weights": {}, "method": method}


def compare_run(
    checkpoint: dict[str, Any], settings: dict[str, Any], fingerprint: str, only: str = ""
) -> list[str]:
    """Refuse settings and data that differ from the checkpoint's. Returns a fork's changes."""
    saved = checkpoint[KEY]
    changed = differences(without_added_defaults(saved["settings"]), without_added_defaults(settings))
    # The fingerprint vouches for the data, so its file may move.
    moved = changed.pop("data.source", None)
    allowed = [name for name in changed if checkpoint.get(FORK_POINT) and name.startswith(FORK_MAY_CHANGE)]
    refused = [
        f"{name} was {old!r} and is now {new!r}"
        for name, (old, new) in changed.items()
        if name not in allowed and name.startswith(only)
    ]
    require(not refused, f"the settings differ from the checkpoint's: {'; '.join(refused)}")
    cause = f"data.source was {moved[0]!r} and is now {moved[1]!r}" if moved else "its content has changed"
    require(saved["fingerprint"] == fingerprint, f"the data differs from the checkpoint's: {cause}")
    return allowed
