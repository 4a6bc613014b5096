"""Many trainers around one model: making each, giving it a stage's rows, and leaving the model as it was."""

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from cl_replay.errors import require
from cl_replay.replay.loop.stage import Stage

MARK = "A stage of cl_replay"
"""The description of a stage's data set. It shows that a set which a trainer has tokenised came from the stage."""
SAME_MODEL = (
    "trainer must give every Trainer the same model: build it once, outside, with get_peft_model in place of "
    "peft_config, and with no model_init"
)


class Trainers:
    """Makes trainers with the user's function, and checks that each one trains the same model on its stage."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        require(callable(make), "trainer must be a function: lambda stage: Trainer(..., train_dataset=stage)")
        self.make = make
        self.model: Any = None
        self._parameters: list[int] = []

    def of(self, stage: Stage, has_share: bool = False) -> Any:
        """A new trainer for the stage, with a copy of its arguments that the caller may change.

        With `has_share`, the trainer first prepares all of the stage's rows, and each epoch then draws from those.
        """
        from transformers import Trainer

        data = _as_dataset(stage)
        trainer = self.make(data)
        is_new = isinstance(trainer, Trainer) and not trainer.state.global_step
        require(is_new, "trainer must return a new transformers.Trainer each time")
        require(
            not getattr(trainer.optimizer, "state", None),
            "build an optimizer inside trainer(stage), so that each stage has a new one",
        )
        require(
            not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled),
            "train_tasks measures and saves a whole model, which FSDP and DeepSpeed divide: use DDP",
        )
        require(
            "ref" not in getattr(trainer.model, "peft_config", {}),
            "this trainer copies the adapter as its reference, so stages cannot be compared: give it a ref_model",
        )
        parameters = list(map(id, trainer.model.parameters()))
        if self.model is None:
            self.model, self._parameters = trainer.model, parameters
        require(parameters == self._parameters and not trainer.model_init, SAME_MODEL)

        rows = trainer.train_dataset
        is_prepared = type(trainer) is not Trainer and getattr(rows, "description", None) == MARK
        require(
            rows is data or is_prepared,
            "pass trainer's argument on as train_dataset, as it is: change the samples before, or in the collator",
        )
        if has_share and data is not stage:
            is_packed = getattr(trainer.args, "packing", False) or getattr(trainer.args, "shuffle_dataset", False)
            require(
                len(rows) == len(data) and not is_packed,
                "memory_share counts rows, and this trainer packs, shuffles or drops them: "
                "pack or filter the data sets first, and turn packing and shuffle_dataset off",
            )
            trainer.train_dataset = replace(stage, parts={0: rows})
        trainer.args = copy.copy(trainer.args)
        return trainer


def release(trainer: Any) -> None:
    """Undoes Accelerate's preparation of the model. Otherwise the next trainer would not get its own precision."""
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    vars(trainer.model).pop("_is_accelerate_prepared", None)


def _is_huggingface(data: Any) -> bool:
    return "datasets" in sys.modules and isinstance(data, getattr(sys.modules["datasets"], "Dataset", ()))


def _as_dataset(stage: Stage) -> Any:
    """If the task is a Hugging Face `Dataset`, the stage's rows as one too, since TRL takes no other kind."""
    like = next(filter(_is_huggingface, [*stage.parts.values(), stage.like]), None)
    if like is None or stage.transform or like.format["type"] == "custom":
        return stage
    from datasets import Dataset, concatenate_datasets

    columns = like.format["columns"] or like.column_names
    new, parts = like.select_columns(columns), []
    for part in stage.parts.values():
        if part is like:
            parts.append(new)
            continue
        rows = [part[row] for row in range(len(part))]
        require(
            all(isinstance(row, Mapping) and set(columns) <= set(row) <= set(like.column_names) for row in rows),
            f"the memory's samples must be dicts with this task's columns, {columns}: "
            "give all sets the same, or drop the others with remove_columns",
        )
        parts.append(Dataset.from_list(rows).select_columns(columns).cast(new.features))
    joined = concatenate_datasets(parts)
    joined.set_format(like.format["type"], **like.format["format_kwargs"])
    joined.info.description = MARK
    joined.is_review, joined.tasks, joined.new_rows = stage.is_review, stage.tasks, stage.new_rows
    return joined
