"""Distillation, EWC and weight averaging in a `Trainer`. The mathematics is that of the methods' own classes."""

from typing import Any

import torch
from more_itertools import always_iterable
from torch import Tensor

from cl_replay.errors import require
from cl_replay.integrations.huggingface.measuring import GRADIENT_ROWS, IGNORED, Inputs, Rows, aligned_labels
from cl_replay.replay.objectives import EWC, Distillation, LiveDistillation
from cl_replay.replay.parts.access import Tensors
from cl_replay.replay.similarity.probe import backward_in_evaluation, evaluating, run_with
from cl_replay.replay.updates import WeightAverage

CLASSES = "classes so far"


class Methods:
    """Applies the `objective` and the `update` of `train_tasks` to each stage's trainer.

    What the methods remember is kept in the dict `saved`. They copy only the weights that are trained, so the
    teacher of a model with adapters is small.
    """

    def __init__(self, objective: Any, update: Any, saved: dict[str, Any]) -> None:
        self.penalties, self.average = list(always_iterable(objective)), update
        self.settings = {name: x for name, x in {"objective": objective, "update": update}.items() if x}
        require(
            {type(each) for each in self.penalties} <= {Distillation, LiveDistillation, EWC},
            "train_tasks takes Distillation or EWC as objective. Put any other loss in compute_loss",
        )
        require(update is None or type(update) is WeightAverage, "train_tasks takes WeightAverage as update")
        self.states: list[Tensors] = saved.setdefault("penalties", [{} for _ in self.penalties])
        self.averaged: Tensors = saved.setdefault("average", {})

    def attach(self, trainer: Any) -> None:
        """Adds the penalties to the trainer's loss, and has it update the average after each step."""
        from transformers import TrainerCallback

        model, own_loss, methods = trainer.model, trainer.compute_loss, self
        for state in (*self.states, self.averaged):
            state.update({name: value.to(trainer.args.device) for name, value in state.items()})

        def compute_loss(
            wrapped: Any, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
        ) -> Any:
            loss, outputs = own_loss(wrapped, dict(inputs), True, num_items_in_batch=num_items_in_batch)
            if model.training:
                # A trainer that counts the items of all accumulated batches does not divide the loss again.
                is_divided = trainer.compute_loss_func or (
                    trainer.model_accepts_loss_kwargs and num_items_in_batch is not None
                )
                batches = trainer.current_gradient_accumulation_steps if is_divided else 1
                loss = loss + self._penalty(model, inputs, outputs) / batches
            return (loss, outputs) if return_outputs else loss

        class Averaging(TrainerCallback):
            def on_step_end(self, *args: Any, **kwargs: Any) -> None:
                frozen = {name for name, x in model.named_parameters(remove_duplicate=False) if not x.requires_grad}
                methods.average.follow(model, methods.averaged, frozen)

        if any(self.states):
            trainer.compute_loss = compute_loss
        if self.average:
            trainer.add_callback(Averaging())

    def finish_task(self, rows: Rows) -> None:
        """Measures EWC's importances on the task's rows, and makes the present model the teacher."""
        model = rows.model
        for penalty, state in zip(self.penalties, self.states, strict=True):
            if isinstance(penalty, EWC):
                with backward_in_evaluation(model):
                    answers = (_predictions(model, x, model(**x)) for x, _ in rows.batches(1, GRADIENT_ROWS))
                    penalty.consolidate(_trained(model), penalty.fisher_of(_trained(model), answers), state)
                continue
            state |= {name: value.detach().clone() for name, value in _trained(model).items()}
            # A classifier's teacher knows only the classes that it has met.
            if (labels := next(rows.batches())[0]["labels"]).ndim == 1:
                every: list[Any] = [state.get(CLASSES, labels), *(inputs["labels"] for inputs, _ in rows.batches())]
                state[CLASSES] = torch.cat(every).unique()

    def evaluation_weights(self) -> Tensors:
        return self.average.evaluation_weights(self.averaged) if self.average else {}

    def _penalty(self, model: Any, inputs: Inputs, outputs: Any) -> Any:
        total: Any = 0.0
        for penalty, state in zip(self.penalties, self.states, strict=True):
            if isinstance(penalty, EWC):
                total += penalty.penalty_of(_trained(model), state)
                continue
            with torch.no_grad(), evaluating(model):
                teacher = run_with(model, {name: x for name, x in state.items() if name != CLASSES}, **inputs)
            # A trainer may compute its loss without the logits, to save memory.
            student = outputs if getattr(outputs, "logits", None) is not None else model(**inputs)
            now, before = (
                _predictions(model, inputs, each)[0][:, state.get(CLASSES, slice(None))]
                for each in (student, teacher)
            )
            total += penalty.penalty_of(now, before) if len(now) else 0.0
        return total


def _trained(model: Any) -> Tensors:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def _predictions(model: Any, inputs: Inputs, outputs: Any) -> tuple[Tensor, Tensor]:
    """The logits and the label of each class or token that is predicted."""
    require(
        "labels" in inputs and not inputs["labels"].is_floating_point(),
        "Distillation and EWC need a model that predicts classes or tokens, and batches with `labels`",
    )
    labels = aligned_labels(model, inputs)
    logits = outputs["logits"]
    # Prompt tuning puts further positions in front.
    logits = logits[:, -labels.shape[1] :] if labels.ndim > 1 else logits
    return logits[labels != IGNORED].float(), labels[labels != IGNORED]
