"""Measuring a model on every row of a set, whatever the trainer's options."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from more_itertools import chunked
from torch import Tensor
from torch.utils.data import Subset

from cl_replay.errors import UsageError
from cl_replay.integrations.huggingface.trainers import Trainers, is_huggingface, release
from cl_replay.replay.loop.stage import Stage
from cl_replay.replay.similarity.probe import LastLayerProbe

GRADIENT_ROWS = 256
"""Gradients are taken of so many evenly spread rows, since all would cost an epoch."""
IGNORED = -100
Inputs = dict[str, Any]


class Rows:
    """A set as a trainer prepares and collates it. `like` is a data set whose kind a list should take."""

    def __init__(
        self, trainers: Trainers, data: Any, transform: Any = None, like: Any = None, task: int = 0
    ) -> None:
        self.trainer = trainers.of(Stage({task: data}, False, transform=transform, like=like))
        self.model, self.loader = trainers.model, self.trainer.get_train_dataloader()

    def batches(self, size: int | None = None, most: int = sys.maxsize) -> Iterator[tuple[Inputs, int]]:
        """In order, on the device, each with its number of rows."""
        from accelerate.utils import send_to_device

        data, args = self.loader.dataset, self.trainer.args
        for rows in chunked(evenly_spread(len(data), most), size or args.per_device_eval_batch_size):
            yield dict(send_to_device(self.loader.collate_fn([data[row] for row in rows]), args.device)), len(rows)

    @torch.no_grad()
    def loss(self) -> float:
        """The mean over all predicted tokens, or over the rows if the model does not predict tokens."""
        total, count = 0.0, 0
        for inputs, rows in self.batches():
            labels = inputs.get("labels")
            has_tokens = labels is not None and labels.ndim > 1 and not labels.is_floating_point()
            if weight := int((aligned_labels(self.model, inputs) != IGNORED).sum()) if has_tokens else rows:
                total, count = total + weight * float(self.batch_loss(inputs)), count + weight
        if not count:
            raise UsageError("a set has no label to predict")
        return total / count

    def batch_loss(self, inputs: Inputs) -> Tensor:
        """The model's own, with no smoothing or penalty. Only a model that has none is given the trainer's."""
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
    """From `evaluate`, by a trainer that drops no row, casts no weight and tells no callback."""
    trainer = trainers.of(Stage({0: data}, False))
    trainer.args.dataloader_drop_last = trainer.args.fp16_full_eval = trainer.args.bf16_full_eval = False
    trainer.callback_handler.callbacks.clear()
    try:
        return {key.removeprefix("eval_"): value for key, value in trainer.evaluate(data).items()}
    finally:
        release(trainer)


def evenly_spread(count: int, most: int) -> list[int]:
    return [count * number // min(count, most) for number in range(min(count, most))]


class TrainerProbe(LastLayerProbe):
    """Measures by the trainer's own preparation and collator."""

    def __init__(self, trainers: Trainers, at_hand: Sequence[Any], transform: Any) -> None:
        self.trainers, self.at_hand, self.transform = trainers, at_hand, transform
        self._rows: dict[tuple[int, int], Rows] = {}
        self._most = sys.maxsize
        tasks = [task for task, data in enumerate(at_hand) if len(data)]
        super().__init__(trainers.model, self._batches, lambda x: self._latest.batch_loss(dict(x)), tasks, 0)

    def gradient(self, task: int) -> Tensor:
        self._most = GRADIENT_ROWS
        try:
            return super().gradient(task)
        finally:
            self._most = sys.maxsize

    def has_textures(self, task: int) -> bool:
        has_convolution = any(isinstance(layer, torch.nn.Conv2d) for layer in self.model.modules())
        return has_convolution and super().has_textures(task)

    def _batches(self, task: int, size: int) -> Iterator[tuple[Inputs, int]]:
        if (task, self._most) not in self._rows:
            data = self.at_hand[task]
            chosen = evenly_spread(len(data), self._most)
            own = data.select(chosen) if is_huggingface(data) else Subset(data, chosen)
            self._rows[task, self._most] = Rows(self.trainers, own, self.transform, self.at_hand[-1], task)
        self._latest = self._rows[task, self._most]
        return self._latest.batches(size or self._latest.trainer.args.per_device_train_batch_size)
