"""Many trainers around one model: making each, giving it a stage's rows, and leaving the model as it was."""

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from cl_replay.common.seeding import isolated
from cl_replay.errors import UsageError, require
from cl_replay.replay.loop.stage import Stage

MARK = "A stage of cl_replay"
"""The description of a stage's data set, which lasts through a trainer's preparation."""
SAME_MODEL = (
    "trainer must give every Trainer the same model: build it once, outside, with get_peft_model in place of "
    "peft_config, and with no model_init"
)


class Trainers:
    """Calls the user's function, and checks what it gives."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        require(callable(make), "trainer must be a function: lambda stage: Trainer(..., train_dataset=stage)")
        self.make = make
        self.model: Any = None

    def of(self, stage: Stage, has_share: bool = False) -> Any:
        """Its arguments are its own copy. With `has_share`, each epoch draws from the rows that it has prepared."""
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

    def try_on(self, stage: Stage, has_share: bool) -> None:
        """Collates the stage's first and last rows together."""
        trainer = self.of(stage, has_share)
        try:
            with isolated(0):
                loader = trainer.get_train_dataloader()
                loader.collate_fn([loader.dataset[0], loader.dataset[len(loader.dataset) - 1]])
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            remedy = "give all sets the same form" + (", or leave out memory_share" if has_share else "")
            raise UsageError(
                f"the trainer cannot batch the tasks {sorted(stage.tasks)} ({error}): {remedy}"
            ) from error


def release(trainer: Any) -> None:
    """Accelerate prepares a model only once, so the next trainer would get this one's precision, or none."""
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    vars(trainer.model).pop("_is_accelerate_prepared", None)


def is_huggingface(data: Any) -> bool:
    return "datasets" in sys.modules and isinstance(data, getattr(sys.modules["datasets"], "Dataset", ()))


def _as_dataset(stage: Stage) -> Any:
    """For Hugging Face data sets, one that joins all of the stage's rows, since TRL takes no other kind."""
    like = next(filter(is_huggingface, [*stage.parts.values(), stage.like]), None)
    if like is None or stage.transform or like.format["type"] == "custom":
        return stage
    from datasets import Dataset, concatenate_datasets

    parts = []
    for own in stage.parts.values():
        if not is_huggingface(own):
            rows = [own[row] for row in range(len(own))]
            require(
                isinstance(rows[0], Mapping),
                f"the memory's samples must be dicts with the columns {like.column_names}",
            )
            columns = sorted({name for row in rows for name in row})
            require(
                set(columns) <= set(like.column_names),
                f"the memory has the columns {columns}, and this task {like.column_names}: give all sets the same",
            )
            own = Dataset.from_list(rows)
            own = own.cast(type(like.features)({name: like.features[name] for name in own.column_names}))
        parts.append(own)
    shown = like.format["columns"] or like.column_names
    for own in parts:
        require(
            set(shown) <= set(own.column_names),
            f"the memory has the columns {own.column_names}, and this task {shown}: "
            "give all sets the same, or drop the others with remove_columns",
        )
    joined = concatenate_datasets([own.select_columns(shown) for own in parts])
    joined.set_format(like.format["type"], **like.format["format_kwargs"])
    joined.info.description = MARK
    joined.is_review, joined.tasks, joined.new_rows = stage.is_review, stage.tasks, stage.new_rows
    return joined
