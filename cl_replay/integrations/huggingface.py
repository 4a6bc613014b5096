"""Replay around Hugging Face's `Trainer` and its subclasses."""

import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from cl_replay.common.devices import device_name
from cl_replay.common.files import write_json
from cl_replay.common.hashing import checksum
from cl_replay.common.seeding import seeded
from cl_replay.errors import UsageError, require
from cl_replay.replay.loop.input_checks import require_samples
from cl_replay.replay.loop.replay_loop import ReplayLoop
from cl_replay.replay.loop.saved_run import SavedRun, data_digest
from cl_replay.replay.loop.scorecard import Scorecard
from cl_replay.replay.loop.stage import Stage
from cl_replay.replay.similarity.probe import LastLayerProbe, sized_batches

RECIPE = (
    *(
        "learning_rate",
        "num_train_epochs",
        "max_steps",
        "per_device_train_batch_size",
        "gradient_accumulation_steps",
    ),
    *("optim", "optim_args", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm"),
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio", "bf16", "fp16"),
    *("label_smoothing_factor", "neftune_noise_alpha", "max_length", "packing"),
)
"""The arguments that are recorded, where a trainer has them."""
GRADIENT_ROWS = 256
CHECKPOINT = "stage-checkpoint.json"
MARK = "A stage of cl_replay"
"""The description of a stage's data set, which lasts through a trainer's preparation."""
FIXED_STEPS = "With max_steps, a review takes that many steps whatever memory_share is: set it by stage.is_review."
SAME_MODEL = (
    "trainer must give every Trainer the same model: build it once, outside, with get_peft_model in place of "
    "peft_config, and with no model_init"
)


def train_tasks(
    trainer: Callable[[Any], Any],
    replay: ReplayLoop,
    train_sets: Sequence[Any],
    test_sets: Sequence[Any],
    folder: str | os.PathLike[str] | None = None,
    watch: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    evaluated_on: Any = "test",
) -> Scorecard:
    """Trains one model on each task in turn, and measures its evaluation loss before the first and after each.

    Args:
        trainer: Makes a new `Trainer` of that model, with its argument as `train_dataset`. That has `is_review`.
        replay: The strategy, the buffer and the seed.
        train_sets: A data set for each task.
        test_sets: Likewise.
        folder: For `results.json` and the state, from which the same call goes on.
        watch: Further sets to measure, by name, such as text of the kind that the model knew.
        settings: Recorded beside the trainer's main arguments, to tell runs apart.
        evaluated_on: `test` or `validation`: what `test_sets` are.
    """
    require(isinstance(watch, Mapping | None), "watch takes its sets by name, such as {'english': rows}")
    watch = dict(watch or {})
    _check_arguments(trainer, replay, train_sets, test_sets, watch)
    replay.expect(len(train_sets))
    trainers, whole = (
        _Trainers(trainer),
        Stage({replay.first_task: train_sets[0]}, False, transform=replay.transform),
    )
    latest = trainers.of(whole)
    if latest.args.seed != replay.memory.seed:
        warnings.warn(
            f"the Trainer's seed is {latest.args.seed}, and the loop's {replay.memory.seed}: pass both the same",
            stacklevel=2,
        )
    recorded = {
        "model": _model_name(latest.model),
        **_adapters(latest.model),
        "learning": _recipe(latest),
        **(settings or {}),
    }
    if replay.learner.strategy.replays:
        recorded["review"] = _recipe(trainers.of(replace(whole, is_review=True)))
    memory = [replay.initial_memory] * (replay.first_task and not callable(replay.initial_memory))
    sets = {
        "train_sets": train_sets,
        "test_sets": test_sets,
        "watch": list(watch.values()),
        "initial_memory": memory,
    }
    digests = {name: data_digest(own) for name, own in sets.items()}
    data, frozen = checksum(digests)[:10], _frozen_digest(latest.model)
    saved = SavedRun(
        folder, replay, latest.model, recorded | digests | {"watched": list(watch), "frozen weights": frozen}
    )
    saved.left_out = {
        name for name, x in latest.model.named_parameters(remove_duplicate=False) if not x.requires_grad
    }
    costs = {"train_seconds": 0.0, "samples_trained": 0} | saved.restore(train_sets)
    card = saved.scorecard(
        len(train_sets),
        settings={"own": recorded},
        evaluated_on=evaluated_on,
        measure="loss",
        higher_is_better=False,
    )
    card.facts |= costs | {"data_fingerprint": data, "device": latest.args.device.type}
    card.facts |= {
        "device_name": device_name(latest.args.device),
        "parameters": sum(x.numel() for x in latest.model.parameters()),
    }
    if replay.memory_share and recorded.get("review", {}).get("max_steps", -1) > 0:
        warnings.warn(FIXED_STEPS, stacklevel=2)
        card.notes.append(FIXED_STEPS)
    if replay.loss is None:
        replay.make_probe = lambda at_hand: _TrainerProbe(trainers, at_hand, replay.transform)

    def measure() -> tuple[list[float], dict[str, float]]:
        return [_loss(latest, each) for each in test_sets], {name: _loss(latest, x) for name, x in watch.items()}

    if not replay.is_restored:
        card.start(*measure())
    for task in range(len(card.matrix), len(train_sets)):
        start = time.perf_counter()
        for stage in replay.stages(train_sets[task]):
            latest = trainers.of(stage)
            _train(latest, stage, saved.path and saved.path.with_name(CHECKPOINT), replay.position)
            card.facts["samples_trained"] += round(len(stage) * latest.state.epoch)
            card.facts["train_seconds"] += time.perf_counter() - start
            saved.save(**{name: card.facts[name] for name in costs})
            start = time.perf_counter()
        if replay.plans[-1].trains:
            latest.log(card.add(*measure()))
        else:
            card.skip()
        saved.save(**{name: card.facts[name] for name in costs})
    card.write()
    return card


class _Trainers:
    """Calls the user's function, and checks what it gives."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self.make, self.model, self.parameters = make, None, list[Tensor]()

    def of(self, stage: Stage) -> Any:
        from transformers import Trainer

        data = _as_dataset(stage)
        trainer = self.make(data)
        is_new = isinstance(trainer, Trainer) and not trainer.state.global_step
        require(is_new, "trainer must return a new transformers.Trainer each time")
        require(trainer.args.world_size == 1, "train_tasks runs in one process")
        require(
            not getattr(trainer.optimizer, "state", None),
            "build an optimizer inside trainer(stage), so that each stage has a new one",
        )
        parameters = list(trainer.model.parameters())
        if self.model is None:
            self.model, self.parameters = trainer.model, parameters
        require(list(map(id, parameters)) == list(map(id, self.parameters)) and not trainer.model_init, SAME_MODEL)
        rows = trainer.train_dataset
        is_packed = getattr(trainer.args, "packing", False) or getattr(trainer.args, "shuffle_dataset", False)
        is_prepared = (
            data is not stage and type(trainer) is not Trainer and getattr(rows, "description", None) == MARK
        )
        require(
            rows is data or is_prepared,
            "pass trainer's argument on as train_dataset, as it is: change the samples before, or in the collator",
        )
        if stage.draws and data is not stage:
            require(
                len(rows) == len(data) and not is_packed,
                "memory_share counts rows, and this trainer packs, shuffles or drops them: "
                "pack or filter the data sets first, and turn packing and shuffle_dataset off",
            )
            trainer.train_dataset = replace(stage, parts={0: rows})
        return trainer


class _TrainerProbe(LastLayerProbe):
    """Measures by the trainer's own preparation, collator and loss."""

    def __init__(self, trainers: _Trainers, at_hand: Sequence[Any], transform: Any) -> None:
        self.trainers, self.at_hand, self.transform = trainers, at_hand, transform
        self._loaders: dict[tuple[int, int], Any] = {}
        self._most = sys.maxsize
        tasks = [task for task, data in enumerate(at_hand) if len(data)]
        super().__init__(trainers.model, self._batches, self._loss, tasks, sys.maxsize)  # type: ignore[arg-type]

    def gradient(self, task: int) -> Tensor:
        """Of evenly spread rows, since all would cost an epoch."""
        self._most = GRADIENT_ROWS
        try:
            return super().gradient(task)
        finally:
            self._most = sys.maxsize

    def has_textures(self, task: int) -> bool:
        return any(isinstance(layer, torch.nn.Conv2d) for layer in self.model.modules()) and super().has_textures(
            task
        )

    def _batches(self, task: int, size: int) -> Iterator[tuple[Any, int]]:
        if (task, self._most) not in self._loaders:
            data, count = self.at_hand[task], len(self.at_hand[task])
            rows = [count * number // min(count, self._most) for number in range(min(count, self._most))]
            own = data.select(rows) if _is_huggingface(data) else Subset(data, rows)
            self.trainer = self.trainers.of(
                Stage({task: own}, False, transform=self.transform, like=self.at_hand[-1])
            )
            self._loaders[task, self._most] = self.trainer.get_train_dataloader()
        loader = self._loaders[task, self._most]
        return sized_batches(loader.dataset, min(size, self.trainer.args.train_batch_size), loader.collate_fn)

    def _loss(self, batch: Any) -> Tensor:
        inputs = {key: x.to(self.trainer.args.device) if isinstance(x, Tensor) else x for key, x in batch.items()}
        return self.trainer.compute_loss(self.model, inputs)


def _is_huggingface(data: Any) -> bool:
    return "datasets" in sys.modules and isinstance(data, getattr(sys.modules["datasets"], "Dataset", ()))


def _as_dataset(stage: Stage) -> Any:
    """For Hugging Face data sets, one that joins all of the stage's rows, since TRL takes no other kind."""
    like = next(filter(_is_huggingface, [*stage.parts.values(), stage.like]), None)
    if like is None or stage.transform or like.format["type"] == "custom":
        return stage
    from datasets import Dataset, concatenate_datasets

    parts = []
    for own in stage.parts.values():
        if not _is_huggingface(own):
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
    joined.is_review, joined.tasks = stage.is_review, stage.tasks
    return joined


def _train(trainer: Any, stage: Stage, note: Path | None, position: list[int]) -> None:
    """`note` is where the latest of the trainer's own checkpoints in this stage is named."""
    from transformers import TrainerCallback

    def stamp(checkpoint: str) -> dict[str, Any]:
        file = Path(checkpoint, "trainer_state.json")
        return {
            "format": 1,
            "stage": position,
            "path": checkpoint,
            "time": file.exists() and file.stat().st_mtime_ns,
        }

    class Hooks(TrainerCallback):
        def on_epoch_begin(self, args: Any, state: Any, *others: Any, **named: Any) -> None:
            if stage.draws:
                trainer.train_dataset.set_epoch(int(state.epoch or 0))

        def on_save(self, args: Any, state: Any, *others: Any, **named: Any) -> None:
            if note and not args.save_only_model:  # Without the optimizer, a stage would go on differently.
                write_json(note, stamp(str(Path(args.output_dir, f"checkpoint-{state.global_step}").absolute())))

    found = json.loads(note.read_bytes()) if note and note.exists() else {"path": ""}
    trainer.add_callback(Hooks())
    is_there = found == stamp(found["path"]) and found["time"]
    trainer.train(resume_from_checkpoint=found["path"] if is_there else None)


def _loss(trainer: Any, data: Any) -> float:
    with seeded(0, "evaluation"):
        values = trainer.evaluate(data)
    if "eval_loss" not in values:
        raise UsageError(
            "the Trainer gives no evaluation loss: the samples need labels, or its arguments label_names"
        )
    return values["eval_loss"]


def _recipe(trainer: Any) -> dict[str, Any]:
    given = {name: getattr(trainer.args, name) for name in RECIPE if hasattr(trainer.args, name)}
    return {name: getattr(value, "value", value) for name, value in given.items()}


def _adapters(model: Any) -> dict[str, Any]:
    """PEFT's settings, but for those that are off, and for versions and paths."""
    found = {}
    for name, config in getattr(model, "peft_config", {}).items():
        own = {key: x for key, x in config.to_dict().items() if x and not key.endswith(("version", "path"))}
        found[f"adapter {name}"] = {
            key: sorted(x) if isinstance(x, set) else getattr(x, "value", x) for key, x in own.items()
        }
    return found


def _frozen_digest(model: Any) -> str:
    """Of some of each weight that is not saved, and so must come again."""
    frozen = (each.detach().flatten() for each in model.parameters() if not each.requires_grad)
    return checksum([each[:: len(each) // 64 + 1] for each in frozen])[:10]


def _model_name(model: Any) -> str:
    name = getattr(getattr(model, "config", None), "name_or_path", "") or type(model).__name__
    return f"{name} with {sum(x.numel() for x in model.parameters() if x.requires_grad):,} trained weights"


def _check_arguments(
    trainer: Any, replay: ReplayLoop, train_sets: Sequence[Any], test_sets: Sequence[Any], watch: dict[str, Any]
) -> None:
    require(
        callable(trainer),
        "trainer must make a new one for each stage: lambda stage: Trainer(..., train_dataset=stage)",
    )
    require(
        isinstance(replay, ReplayLoop), "replay must be a loop, such as ReplayLoop(Concurrent(), TaskBalanced(500))"
    )
    require(not replay.plans, "this ReplayLoop has been used: make a new one")
    require(
        not replay.memory.buffer.is_online, "a Trainer makes its own batches, so it cannot fill an online buffer"
    )
    require(
        not (replay.with_task or replay.collate),
        "the Trainer's data_collator makes the batches: leave out the loop's with_task and collate",
    )
    for name, sets in (("train_sets", train_sets), ("test_sets", test_sets)):
        is_list = isinstance(sets, list | tuple) and len(sets) == len(train_sets) > 0
        require(
            is_list and not isinstance(sets[0], Mapping),
            f"{name} must be a list with a data set for each of the {len(train_sets)} tasks",
        )
        for task, each in enumerate(sets):
            require_samples(each, f"{name}[{task}]")
    for name, each in watch.items():
        require_samples(each, f"watch[{name!r}]")
