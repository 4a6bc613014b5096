"""What a network must know of a stream. It travels in checkpoints, so that they load without the data."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from cl_replay.data.scales import Scale
from cl_replay.errors import require

Label = int | str
TOKENS = "NT"


@dataclass
class Layout:
    """`outputs[t][j]` is the network output that stands for `classes[t][j]`, named `names[t][j]`."""

    shape: list[int]
    dtype: str
    scenario: str
    outputs: list[list[int]]
    classes: list[list[Label]]
    names: list[list[str]]
    mean: list[float]
    std: list[float]
    heads: list[int] | None = None
    """Each task's head, where several tasks share one in the task scenario."""
    from_benchmark: bool = False
    """If so, a user's own model has the output `c` for the class `c`."""
    is_blurry: bool = False
    axes: str | None = None
    """Those of the source's arrays."""
    scale: dict[str, Any] | None = None
    """The fields of the training set's `Scale`."""
    unpadded_shape: list[int] | None = None
    """Of a sample before `pad_to`."""
    test_transform: list[dict[str, Any]] | None = None
    """What makes a sample of a full-size picture."""
    encoding: dict[str, Any] | None = None
    """What makes a sample of a table's row."""
    task_names: list[str | None] | None = None
    retired: list[int] | None = None
    """The outputs that are never chosen again."""
    compresses: bool = False
    """Whether the network draws in the features that lie far outside the first task's range."""

    @property
    def is_text(self) -> bool:
        return "tokenizer" in (self.encoding or {})

    @property
    def widths(self) -> list[int] | None:
        """How many inputs a table had at each task."""
        return (self.encoding or {}).get("widths")

    @property
    def output_count(self) -> int:
        return max(map(max, self.outputs)) + 1

    @property
    def shares_outputs(self) -> bool:
        """Whether a model can answer a task's rows before it is trained on them."""
        return self.scenario != "task" and len(set(chain(*self.outputs))) < len(self.named_outputs)

    @property
    def raw_shape(self) -> list[int]:
        return self.unpadded_shape or self.shape

    @property
    def named_outputs(self) -> list[tuple[str, int]]:
        """Of all tasks, in their order."""
        return list(zip(chain(*self.names), chain(*self.outputs), strict=True))

    def training_scale(self) -> Scale:
        return Scale(**self.scale) if self.scale else Scale(self.mean, self.std)

    def check(self, what: str, parts: list[Any]) -> list[str]:
        """Refuses samples that the model cannot take. Returns any warnings."""
        if self.encoding:
            return []
        shape, dtype = list(parts[0].shape[1:]), str(parts[0].dtype)
        require(
            (shape, dtype) == (self.shape, self.dtype),
            f"{what} has {dtype} samples of shape {shape}, "
            f"but the model was trained on {self.dtype} of shape {self.shape}",
        )
        has_scale = self.axes != TOKENS and (self.scale or not self.from_benchmark)
        return self.training_scale().check(what, parts) if has_scale else []

    def brightest_pixel(self) -> float:
        """For a backbone that takes pixels from 0 to 1."""
        if self.dtype == "torch.uint8":
            return 255.0
        scale = self.training_scale()
        require(
            scale.low >= 0 and scale.high <= 1,
            f"a pretrained backbone needs bytes or pixels from 0 to 1, not values from {scale.low} to {scale.high}",
        )
        return 1.0

    def network_arguments(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "outputs": self.outputs,
            "shared_head": self.scenario != "task",
            "mean": self.mean,
            "std": self.std,
            "head_of_task": self.heads,
            "takes_tokens": self.axes == TOKENS,
            "compresses": self.compresses,
        }
