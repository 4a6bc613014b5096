"""The layout of a checkpoint, and how one is written and read. No other code knows that layout."""

import io
import json
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from cl_replay import migrations
from cl_replay.checkpoints.history import Cursor, History
from cl_replay.common.files import atomic_file
from cl_replay.data.layout import Layout
from cl_replay.errors import UsageError, require

FORMAT = 4
KEY, CONFIG, FORK_POINT = "cl_replay", "cl_replay_config", "cl_replay_fork_point"
NOT_WRITTEN = ("weights", "config", "is_fork_point", "folder")


@dataclass
class RunState:
    """Everything that a run needs in order to resume. Each component saves and loads its own field."""

    settings: dict[str, Any]
    content: dict[str, str]
    """Digests of the code and files that the settings name."""
    fingerprint: str | None
    """The checksum of the data, or None if it cannot be compared."""
    cursor: Cursor
    mid_epoch: bool
    history: History
    buffer: dict[str, Any] | None
    """The settings of the buffer that filled `memory`, which a strategy may have chosen."""
    memory: dict[str, Any]
    initial_weights: dict[str, Tensor]
    optimizer: dict[str, Any] | None
    layout: Layout | None = None
    """Only a classifier has this field, `network` and `method`."""
    network: dict[str, Any] = field(default_factory=dict)
    method: dict[str, Any] = field(default_factory=dict)
    # These are known only of a checkpoint that has been read.
    weights: dict[str, Tensor] = field(default_factory=dict)
    config: str | None = None
    is_fork_point: bool = False
    folder: Path = Path()

    def write_into(self, checkpoint: dict[str, Any]) -> None:
        """Adds this state to the checkpoint that Lightning has prepared."""
        saved = {name: value for name, value in vars(self).items() if name not in NOT_WRITTEN}
        checkpoint[KEY] = saved | {
            "format": FORMAT,
            "cursor": asdict(self.cursor),
            # As text, since torch.save is slow on many small values.
            "history": json.dumps(vars(self.history)),
            "layout": json.dumps(self.layout and vars(self.layout)),
        }
        checkpoint.get("callbacks", {}).pop("Timer", None)  # max_time counts anew on a resume.
        if "optimizer_states" in checkpoint:
            checkpoint["optimizer_states"] = []  # Lightning would load them before the stage has its optimizer.
        else:
            checkpoint[KEY]["optimizer"] = None

    @classmethod
    def read(cls, path: str | Path) -> Self:
        return cls.of(read_checkpoint(path), path)

    @classmethod
    def of(cls, checkpoint: dict[str, Any], path: str | Path) -> Self:
        """Extracts the state from a checkpoint that was loaded from `path`, and migrates it if it is old."""
        require(isinstance(checkpoint, dict) and KEY in checkpoint, f"{path} is not a cl_replay checkpoint")
        version = checkpoint[KEY]["format"]
        require(version <= FORMAT, f"{path} has format {version}, from a later cl_replay; this one reads {FORMAT}")
        path = Path(path).expanduser()
        saved = dict(migrations.checkpoint(checkpoint, path, load_file)[KEY])
        del saved["format"]
        if layout := json.loads(saved.pop("layout")):
            saved["layout"] = Layout(**layout)
        saved["cursor"] = Cursor(**saved["cursor"])
        saved["history"] = History(**json.loads(saved["history"]))
        return cls(
            **saved,
            weights=checkpoint["state_dict"],
            config=checkpoint.get(CONFIG),
            is_fork_point=checkpoint.get(FORK_POINT, False),
            folder=path.parent,
        )

    def arguments(self, part: str) -> dict[str, Any]:
        """Returns the constructor arguments of the `model` or the `data`, as plain data."""
        return self.settings[part]["init_args"]

    def config_text(self, with_data: bool = True) -> str:
        """The config that `cl-replay fit` stored, or one made from the settings of a run from Python."""
        if self.config:
            return self.config
        config = {part: settings for part, settings in self.settings.items() if with_data or part != "data"}
        require(
            "'object':" not in str(config),
            "this run was given objects in Python, so its checkpoint holds no config: add --config, or use Python",
        )
        model = self.arguments("model")
        recipes = {
            kind: model[kind]["init_args"] for kind in ("learning", "review", "first_task") if model.get(kind)
        }
        config["model"] = config["model"] | {"init_args": model | recipes}
        return yaml.safe_dump({**config, "seed_everything": model["seed"] % 2**32}, sort_keys=False)


def label(checkpoint: dict[str, Any], config: str | None, is_fork_point: bool) -> None:
    """Adds the run's config to a checkpoint, and says whether other runs may fork from it."""
    checkpoint[CONFIG], checkpoint[FORK_POINT] = config, is_fork_point


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, and checks them as they are read.

    Lightning's own class writes to the temporary folder first, and a move from there may not be atomic.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save_file(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        checkpoint = read_checkpoint(path)
        RunState.of(checkpoint, path)  # Lightning would fail on a foreign file before it shows it to the module.
        return checkpoint


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    path = Path(path).expanduser()
    hint = f": name {path / 'last.ckpt'}" if (path / "last.ckpt").is_file() else ""
    require(path.is_file(), f"there is no checkpoint file at {path}{hint}")
    return load_file(path)


def save_file(content: dict[str, Any], path: Path) -> None:
    # Serialise in memory first, because torch.save reports a full disk with an error that does not say so.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic_file(path) as file:
        file.write(buffer.getbuffer())


def load_file(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()  # torch.load does not check the checksums.
    except zipfile.BadZipFile as error:
        raise UsageError(f"{path} is truncated, or is not a checkpoint") from error
    require(damaged is None, f"{path} is damaged: its checksums do not match")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise UsageError(f"{path} is not a cl_replay checkpoint: it does not load as plain data") from error
