"""Writing, reading and checking checkpoints."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch.plugins.io import TorchCheckpointIO

from cl_replay.errors import UsageError, require
from cl_replay.files import atomic_file
from cl_replay.hashing import checksum
from cl_replay.training import sidecar

FORMAT = 3
KEY = "cl_replay"
CONFIG = "cl_replay_config"
FORK_POINT = "cl_replay_fork_point"


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes in the temporary folder, from which a move may not be atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path, beside = Path(path), None
        is_wanted = checkpoint.pop(sidecar.WANTED, False)
        if is_wanted and (constants := sidecar.split_off(checkpoint[KEY], checkpoint["state_dict"])):
            beside = sidecar.path_for(path, checksum(constants)[:16])
            checkpoint[KEY][sidecar.NAME] = beside.name
            if not beside.exists():
                save_file(constants, beside)
        save_file(checkpoint, path)
        sidecar.remove_others(path, beside)  # Only now, so that a crash leaves a checkpoint with its sidecar.

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        return read_checkpoint(path)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    path = Path(path).expanduser()
    hint = f": name {path / 'last.ckpt'}" if (path / "last.ckpt").is_file() else ""
    require(path.is_file(), f"there is no checkpoint file at {path}{hint}")
    checkpoint = load_file(path)
    require(isinstance(checkpoint, dict) and KEY in checkpoint, f"{path} is not a cl_replay checkpoint")
    version = checkpoint[KEY]["format"]
    require(version <= FORMAT, f"{path} has format {version}, from a later cl_replay; this one reads {FORMAT}")
    attach_sidecar(checkpoint, path)
    return checkpoint


def attach_sidecar(checkpoint: dict[str, Any], path: str | Path) -> None:
    if name := checkpoint[KEY].pop(sidecar.NAME, None):
        beside = Path(path).expanduser().resolve().with_name(name)
        require(beside.is_file(), f"{path} is from an unfinished run, and needs the file {name} beside it")
        checkpoint[KEY] |= load_file(beside)
        checkpoint["state_dict"] |= checkpoint[KEY].pop(sidecar.FROZEN_WEIGHTS, {})


def config_of(checkpoint: dict[str, Any], with_data: bool = True) -> str:
    """The config that `cl-replay fit` stored, or one made from the settings of a run from Python."""
    if checkpoint.get(CONFIG):
        return checkpoint[CONFIG]
    parts = ("model", "data", "trainer") if with_data else ("model", "trainer")
    config = {part: checkpoint[KEY]["settings"][part] for part in parts}
    require(
        "'object':" not in str(config),
        "this run was given objects in Python, so its checkpoint holds no config: add --config, or use Python",
    )
    own = config["model"]["init_args"]
    recipes = {kind: own[kind]["init_args"] for kind in ("learning", "review", "first_task") if own.get(kind)}
    config["model"] = {**config["model"], "init_args": own | recipes}
    return yaml.safe_dump({**config, "seed_everything": own["seed"] % 2**32}, sort_keys=False)


def upgrade(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Our part of a checkpoint, with the fields of today's format. Its `format` still says where it came from."""
    saved = checkpoint[KEY]
    if "content" not in saved:  # Format 1, unless it has been through here.
        saved = _from_format_1(saved)
    return saved


def save_file(content: dict[str, Any], path: Path) -> None:
    # Through memory, because torch.save turns a full disk into an error that does not say so.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic_file(path) as file:
        file.write(buffer.getbuffer())


def load_file(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()  # torch.load does not check the checksums
    except zipfile.BadZipFile as error:
        raise UsageError(f"{path} is truncated, or is not a checkpoint") from error
    require(damaged is None, f"{path} is damaged: its checksums do not match")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise UsageError(f"{path} is not a cl_replay checkpoint: it does not load as plain data") from error


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """It had a field for DER++'s logits and one for Distillation's answers, which are now columns."""
    stored = {
        task: (kept, {"stored": x}) for task, (kept, x) in enumerate(saved.get("stored_logits", [])) if len(x)
    }
    recorded, kept = {}, saved["memory"]["kept"]
    for task, answers in (saved.get("teacher") or {"recorded": {}})["recorded"].items():
        recorded[task] = (kept[task] if task < len(kept) else torch.arange(len(answers)), {"recorded": answers})
    return {
        **saved,
        "content": {},
        "layout": json.dumps(saved.get("layout")),
        "initial_weights": {},
        "method": {"states": {}, "fitted": {}},
        "method_constants": {"stored_columns": stored, "task_columns": recorded, "teacher": None},
    }
