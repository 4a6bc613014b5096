"""Measuring a model on every row of a set, whatever the trainer's options."""

import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from more_itertools import chunked
from torch import Tensor

from cl_replay.errors import UsageError, require
from cl_replay.integrations.huggingface.trainers import Trainers, release
from cl_replay.replay.loop.stage import Stage
from cl_replay.replay.similarity.probe import LastLayerProbe

GRADIENT_ROWS = 256
"""Gradients are measured on this many evenly spread rows of a task, since all rows would cost an epoch."""
IGNORED = -100
Inputs = dict[str, Any]


class Rows:
    """A trainer's `train_dataset`, as that trainer prepares and collates it."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.model, self.loader = trainer, trainer.model, trainer.get_train_dataloader()

    def batch(self, rows: list[int]) -> Inputs:
        """These rows as one batch, on the trainer's device."""
        from accelerate.utils import send_to_device

        samples = [self.loader.dataset[row] for row in rows]
        return dict(send_to_device(self.loader.collate_fn(samples), self.trainer.args.device))

    def batches(self, size: int | None = None, most: int = sys.maxsize) -> Iterator[tuple[Inputs, int]]:
        """Yields each batch with its number of rows. If there are more than `most` rows, they are evenly spread."""
        total = len(self.loader.dataset)
        count = min(total, most)
        chosen = [total * number // count for number in range(count)]
        for rows in chunked(chosen, size or self.trainer.args.per_device_eval_batch_size):
            yield self.batch(rows), len(rows)

    @torch.no_grad()
    def loss(self) -> float:
        """The mean over all predicted tokens, or over the rows if the model does not predict tokens."""
        total, count = 0.0, 0
        for inputs, rows in self.batches():
            labels = inputs.get("labels")
            has_tokens = labels is not None and labels.ndim > 1 and not labels.is_floating_point()
            if weight := int((aligned_labels(self.model, inputs) != IGNORED).sum()) if has_tokens else rows:
                total, count = total + weight * float(self.batch_loss(inputs)), count + weight
        require(count, "a test set has no label to predict")
        return total / count

    def batch_loss(self, inputs: Inputs) -> Tensor:
        """The model's own loss, with no smoothing or penalty. If the model has none, it is the trainer's loss."""
        if "labels" in inputs and hasattr(self.model, "can_generate"):
            return self.model(**inputs)[0]
        try:
            return self.trainer.compute_loss(self.model, inputs)
        except ValueError as error:
            raise UsageError(f"the Trainer gives no loss, so the samples may lack labels: {error}") from error


def aligned_labels(model: Any, inputs: Inputs) -> Tensor:
    """For each position of the logits, the label that it predicts. A causal model predicts the next token."""
    labels = inputs["labels"]
    is_causal = getattr(model, "can_generate", bool)() and not model.config.is_encoder_decoder
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED) if is_causal else labels


def trainers_metrics(trainers: Trainers, data: Any) -> dict[str, float]:
    """What `Trainer.evaluate` gives, with a new trainer that drops no row, casts no weight and has no callbacks."""
    trainer = trainers.of(Stage({0: data}))
    trainer.args.dataloader_drop_last = trainer.args.fp16_full_eval = trainer.args.bf16_full_eval = False
    trainer.callback_handler.callbacks.clear()
    try:
        return {key.removeprefix("eval_"): value for key, value in trainer.evaluate(data).items()}
    finally:
        release(trainer)


class TrainerProbe(LastLayerProbe):
    """Measures the model for a strategy or a buffer, on batches that the user's trainer prepares and collates.

    Args:
        trainers: Makes the user's trainers.
        transform: The loop's augmentation.
        sets: The samples that each task may use. The last is the new task's.
    """

    def __init__(self, trainers: Trainers, transform: Any, sets: Sequence[Any]) -> None:
        # Cached, and made only when needed, since a trainer may tokenise all rows as it is built.
        self._rows = cache(
            lambda task: Rows(trainers.of(Stage({task: sets[task]}, transform=transform, like=sets[-1])))
        )
        self._most = sys.maxsize
        tasks = [task for task, data in enumerate(sets) if len(data)]
        super().__init__(
            trainers.model, self._batches, lambda x: self._rows(tasks[-1]).batch_loss(dict(x)), tasks, 0
        )

    def gradient(self, task: int) -> Tensor:
        self._most = GRADIENT_ROWS
        gradient = super().gradient(task)
        self._most = sys.maxsize
        return gradient

    def has_textures(self, task: int) -> bool:
        has_convolution = any(isinstance(layer, torch.nn.Conv2d) for layer in self.model.modules())
        return has_convolution and super().has_textures(task)

    def _batches(self, task: int, size: int) -> Iterator[tuple[Inputs, int]]:
        rows = self._rows(task)
        return rows.batches(size or rows.trainer.args.per_device_train_batch_size, self._most)
