"""What a network must know about its data. Checkpoints hold it, so that they load without the data."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from cl_replay.data.scales import Scale
from cl_replay.errors import require

Label = int | str
TOKENS = "NT"


@dataclass
class Layout:
    """The form of a stream's samples, and how its classes map to the network's outputs.

    The class `classes[t][j]` of task `t` has the name `names[t][j]`, and is predicted by the output
    `outputs[t][j]`.
    """

    shape: list[int]
    dtype: str
    scenario: str
    outputs: list[list[int]]
    classes: list[list[Label]]
    names: list[list[str]]
    mean: list[float]
    std: list[float]
    heads: list[int] | None = None
    """Each task's head. It is set only if some tasks share a head in the task scenario."""
    from_benchmark: bool = False
    """Whether the data is an Avalanche benchmark. A user's own model then predicts the class `c` by output `c`."""
    is_blurry: bool = False
    axes: str | None = None
    """The axes of the source's arrays, such as `NHWC`."""
    scale: dict[str, Any] | None = None
    """The fields of the training set's `Scale`."""
    unpadded_shape: list[int] | None = None
    """The shape of a sample before `pad_to` was applied."""
    test_transform: list[dict[str, Any]] | None = None
    """The description of the transforms that turn a full-size picture into a sample."""
    encoding: dict[str, Any] | None = None
    """How a table's row or text is turned into a sample."""
    task_names: list[str | None] | None = None
    retired: list[int] | None = None
    """The outputs of the classes that are never predicted again."""
    compresses: bool = False
    """Whether the network shrinks the features that lie far outside the first task's range."""

    @property
    def is_text(self) -> bool:
        return "tokenizer" in (self.encoding or {})

    @property
    def widths(self) -> list[int] | None:
        """For a table, the number of inputs at each task."""
        return (self.encoding or {}).get("widths")

    @property
    def output_count(self) -> int:
        return max(map(max, self.outputs)) + 1

    @property
    def shares_outputs(self) -> bool:
        """Whether tasks have outputs in common, so that a model can answer a task before training on it."""
        return self.scenario != "task" and len(set(chain(*self.outputs))) < len(self.named_outputs)

    @property
    def raw_shape(self) -> list[int]:
        return self.unpadded_shape or self.shape

    @property
    def named_outputs(self) -> list[tuple[str, int]]:
        """The name and the output of every class of every task, in the order of the tasks."""
        return list(zip(chain(*self.names), chain(*self.outputs), strict=True))

    def training_scale(self) -> Scale:
        return Scale(**self.scale) if self.scale else Scale(self.mean, self.std)

    def check(self, what: str, parts: list[Any]) -> list[str]:
        """Refuses samples that the model cannot take, and returns any warnings. `what` names them in messages."""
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
        """Returns the value of white, 255 or 1, for a backbone that takes pixels from 0 to 1."""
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
