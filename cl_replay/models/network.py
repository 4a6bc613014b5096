"""A backbone with heads."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import update_bn

from cl_replay.errors import UsageError, require
from cl_replay.replay.probe import evaluating


class Network(nn.Module):
    """Normalises raw samples, then runs the backbone and all heads once for a batch of mixed tasks.

    The heads are groups of rows of one linear layer. So a step costs the same with 100 tasks as with 5, and
    no parameter is ever without a gradient. Outputs that a sample may not use are masked with `-inf`.
    """

    mean: Tensor
    std: Tensor
    owns: Tensor
    hidden: Tensor
    has_features = True

    def __init__(
        self,
        backbone: nn.Module,
        shape: Sequence[int],
        outputs: Sequence[Sequence[int]],
        shared_head: bool,
        mean: Sequence[float],
        std: Sequence[float],
        add_heads: bool = True,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.shared_head = shared_head
        per_channel = (-1, *[1] * (len(shape) - 1))
        self.register_buffer("mean", torch.tensor(mean).view(per_channel))
        self.register_buffer("std", torch.tensor(std).view(per_channel))
        owns = torch.zeros(len(outputs), max(map(max, outputs)) + 1, dtype=torch.bool)
        for task, units in enumerate(outputs):
            owns[task, list(units)] = True
        self.register_buffer("owns", owns, persistent=False)
        self.register_buffer("hidden", ~owns)
        features, classes = self._count_features(shape), owns.shape[1]
        require(
            add_heads or features == classes, f"the model has {features} outputs, but this stream needs {classes}"
        )
        self.heads = nn.Linear(features, classes) if add_heads else nn.Identity()

    def reveal(self, task: int) -> None:
        """Let a shared head use the classes of tasks up to `task`."""
        if self.shared_head:
            self.hidden[:] = ~self.owns[: task + 1].any(0)

    def unused_outputs(self, tasks: Iterable[int]) -> Tensor:
        return self.hidden[list(tasks)].all(0)

    def normalize(self, x: Tensor) -> Tensor:
        # Contiguous, since a user's backbone may call `view`.
        return (
            x.to(self.mean.dtype, memory_format=torch.contiguous_format, copy=True).sub_(self.mean).div_(self.std)
        )

    def features(self, x: Tensor) -> Tensor:
        return self.answer(x)[0]

    def unmasked(self, x: Tensor) -> Tensor:
        return self.answer(x)[1]

    def answer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The features, and the logits of all outputs."""
        features = self._run_backbone(x)
        return features, self.heads(features)

    def mask(self, logits: Tensor, task: Tensor | int) -> Tensor:
        # A shared head has one mask for all tasks.
        return logits.masked_fill(self.hidden[0 if self.shared_head else task], -torch.inf)

    def forward(self, x: Tensor, task: Tensor | int | None = None) -> Any:
        """The logits that samples of `task` may use, or without a task all that `answer` gives."""
        features, logits = self.answer(x)
        return (features, logits) if task is None else self.mask(logits, task)

    def heads_of(self, tasks: list[int]) -> Tensor:
        """A row for each head that these tasks have trained, which is true at their outputs."""
        return self.owns[tasks].any(0, keepdim=True) if self.shared_head else self.owns[tasks]

    def batch_norms(self) -> nn.Module:
        return nn.ModuleList(layer for layer in self.modules() if isinstance(layer, _BatchNorm))

    def reestimate_statistics(self, batches: Iterable[Tensor]) -> None:
        """Replace BatchNorm's statistics by their average over `batches`."""
        update_bn(map(self.normalize, batches), self.backbone)

    def _run_backbone(self, x: Tensor) -> Tensor:
        return self.backbone(self.normalize(x)).flatten(1)

    @torch.no_grad()
    def _count_features(self, shape: Sequence[int]) -> int:
        try:
            with evaluating(self.backbone):
                return self._run_backbone(torch.zeros(2, *shape)).shape[1]
        except (RuntimeError, AttributeError) as error:
            raise UsageError(f"the backbone gives no features for samples of shape {shape}: {error}") from error
