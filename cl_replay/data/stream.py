"""The base class of all data modules."""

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
    """A Lightning data module that holds a sequence of tasks.

    After `setup`, `sizes` holds each task's number of training samples.
    """

    sizes: list[int]
    sample_bytes: int
    """The size of one sample's inputs, in bytes."""
    fingerprint: str
    """A checksum of the samples' bytes. Stored runs hold it, so it must never be computed in another way."""
    source_form = ""
    """A checksum of what `content_id` leaves out, such as shapes and class names. It is set by `content_id`."""
    content_follows_seed = False
    """Whether `content_id` differs between seeds."""
    looks_forward = False
    """Whether the tasks are in the order of time, so that the main score is the accuracy on the next task."""

    def __init__(self, seed: int | None) -> None:
        super().__init__()
        self.seed = resolve_seed(seed)

    def __getstate__(self) -> dict[str, Any]:
        # A running trainer cannot be copied, so it is left out, as a LightningModule does.
        return vars(self) | {"trainer": None}

    def state_dict(self) -> dict[str, Any]:
        """Returns what a resumed run must match besides `fingerprint`. Lightning keeps it in checkpoints."""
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
        """Returns what identifies the data beyond its settings, such as a digest of a file. It may be empty."""
        return " ".join(content_of(self.arguments(), "data").values())

    def content(self) -> dict[str, str]:
        """Returns a digest of the user's own code that the stream runs, for each setting that names some."""
        return content_of(type(self), "data")

    @property
    def evaluated_on(self) -> Any:
        """`test` or `validation`, or None if the errors are computed exactly and need no samples."""
        return self.facts().get("evaluated_on")

    def summary_text(self) -> str:
        """Returns a description of what was read, which is printed before training."""
        return ""

    def warnings(self) -> list[str]:
        """Returns the warnings about the data that the user should see before training."""
        return []

    @abstractmethod
    def labels(self, task: int) -> Tensor:
        """Returns the class of each of a task's training samples. The buffer chooses by them."""

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """Returns what `results.json` records about the data."""


def fingerprint(tensors: Iterable[Tensor], text: str = "") -> str:
    """A checksum that tells a resumed run whether its data is still the same."""
    chunks = (chunk for tensor in tensors for chunk in storage.chunks(storage.identities(tensor)))
    return f"{crc(chain([text.encode()], (chunk.contiguous().numpy().data for chunk in chunks))):08x}"
