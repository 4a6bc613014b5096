"""What every data module offers a continual module."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import chain
from typing import Any

from lightning.pytorch import LightningDataModule
from torch import Tensor

from cl_replay.common.hashing import crc
from cl_replay.common.seeding import resolve_seed
from cl_replay.data import storage
from cl_replay.errors import require
from cl_replay.settings.content import content_of
from cl_replay.settings.description import Configurable


class Stream(Configurable, LightningDataModule, ABC):
    """A sequence of tasks. After `setup`, `sizes` holds each task's number of training samples."""

    sizes: list[int]
    sample_bytes: int
    """The size of one sample's inputs."""
    fingerprint: str
    """A checksum of the samples' bytes. Stored runs hold it, so it must never be computed in another way."""
    source_form = ""
    """A checksum of what `content_id` leaves out, such as shapes and class names. Known once that is."""
    content_follows_seed = False
    """Whether `content_id` differs between seeds."""
    looks_forward = False
    """Whether the tasks are in the order of time, so that a model is judged by the next one."""

    def __init__(self, seed: int | None) -> None:
        super().__init__()
        self.seed = resolve_seed(seed)

    def __getstate__(self) -> dict[str, Any]:
        # A running trainer cannot be copied, so it is left out, as a LightningModule does.
        return vars(self) | {"trainer": None}

    def state_dict(self) -> dict[str, Any]:
        """What `fingerprint` leaves out. Lightning keeps it in checkpoints, and older ones lack it."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        changed = [name for name, now in self.state_dict().items() if state_dict.get(name, now) != now]
        require(not changed, f"the data differs from the checkpoint's in its {' and '.join(changed)}")

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "seed": self.seed}

    # Lightning asks the data module for loaders, but they follow from the module's plan.

    def train_dataloader(self) -> Any:
        return self.trainer.lightning_module.train_dataloader()  # type: ignore[union-attr]

    def test_dataloader(self) -> Any:
        return self.trainer.lightning_module.test_dataloader()  # type: ignore[union-attr]

    def val_dataloader(self) -> Any:
        return self.trainer.lightning_module.val_dataloader()  # type: ignore[union-attr]

    def predict_dataloader(self) -> Any:
        return self.trainer.lightning_module.predict_dataloader()  # type: ignore[union-attr]

    def on_exception(self, exception: BaseException) -> None:
        # Lightning tells the data module of a failure, but not the model.
        self.trainer.lightning_module.end_fit()  # type: ignore[union-attr, operator]

    def content_id(self) -> str:
        """What identifies the data beyond its settings, such as a digest of a file. Empty if they say it all."""
        return " ".join(content_of(self.arguments(), "data").values())

    def content(self) -> dict[str, str]:
        """Digests of the user's code that the stream runs, by setting."""
        return content_of(type(self), "data")

    @property
    def evaluated_on(self) -> Any:
        """`test` or `validation`, or None where errors are computed exactly."""
        return self.facts().get("evaluated_on")

    def summary_text(self) -> str:
        """What was read, to print before training."""
        return ""

    def warnings(self) -> list[str]:
        return []

    @abstractmethod
    def labels(self, task: int) -> Tensor:
        """The classes of a task's training samples, for the buffer."""

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """What `results.json` records of the data."""


def fingerprint(tensors: Iterable[Tensor], text: str = "") -> str:
    """A checksum that tells a resumed run whether its data is still the same."""
    chunks = (chunk for tensor in tensors for chunk in storage.chunks(storage.identities(tensor)))
    return f"{crc(chain([text.encode()], (chunk.contiguous().numpy().data for chunk in chunks))):08x}"
