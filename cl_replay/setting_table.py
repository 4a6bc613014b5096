"""Every setting of a run, once, with the traits by which the parser, sweeps, forks and extensions treat it."""

from enum import Flag, auto


class Trait(Flag):
    CLASS = auto()
    """Takes a built-in class by its name, however that is typed."""
    WORD = auto()
    """Takes one of a few words, in any case."""
    FORKS = auto()
    """A fork or an extension may change it."""
    PREDICTS = auto()
    """`test`, `predict` and `export` need the checkpoint's value."""
    INHERITED = auto()
    """Says how to treat samples, so an extension takes it from its run."""
    RECORDED = auto()
    """A flag of the trainer that results and checkpoints hold."""
    DECISIVE = auto()
    """A flag of the trainer that makes a sweep's run another run."""
    UNSAVED = auto()
    """Says which run to carry on, so a saved config leaves it out."""


CLASS, WORD, FORKS, PREDICTS, INHERITED, RECORDED, DECISIVE, UNSAVED = Trait
PLAIN = Trait(0)
SETTINGS = {
    "model.replay": CLASS | FORKS,
    "model.replay.strategy": CLASS,
    "model.replay.similarity": CLASS,
    "model.replay.order": CLASS,
    "model.buffer": CLASS,
    "model.backbone": CLASS | PREDICTS,
    "model.backbone.stem": WORD,
    "model.backbone.pooling": WORD,
    "model.head": CLASS | PREDICTS,
    "model.objective": CLASS,
    "model.objective.fisher": WORD,
    "model.update": CLASS | PREDICTS,
    "model.readout": CLASS,
    "model.readout.class_weight": FORKS | WORD,
    "model.readout.strength": FORKS,
    "model.retrieval": CLASS,
    "model.learning": FORKS,
    "model.first_task": PLAIN,
    "model.learning.mixing": WORD,
    "model.learning.batch_norm": WORD,
    "model.learning.scheduler_interval": WORD,
    "model.review": FORKS,
    "model.reestimate_batch_norm": FORKS,
    "model.evaluate": WORD,
    "model.metrics": PLAIN,
    "model.evaluate_every": PLAIN,
    "model.model": PREDICTS,
    **dict.fromkeys(["model.outputs", "model.init", "model.solver"], WORD),
    **dict.fromkeys(["model.freeze_backbone", "model.seed", "model.loss", "model.ridge"], PLAIN),
    **dict.fromkeys(["data.scenario", "data.kind", "data.standardize"], WORD),
    **dict.fromkeys(["data.validation", "data.augment", "data.image_size", "data.pad_to"], INHERITED),
    **dict.fromkeys(["data.corrupt_test", "data.seed", "data.axes", "data.fields"], INHERITED),
    **dict.fromkeys(["data.lazy", "data.test_transform"], INHERITED),
    **dict.fromkeys(["data.label", "data.text", "data.image", "data.id", "data.task_by"], INHERITED),
    **dict.fromkeys(["data.features", "data.ignore", "data.categories"], INHERITED),
    **dict.fromkeys(["data.date_format", "data.separator", "data.decimal"], INHERITED),
    "data.task_period": WORD | INHERITED,
    **dict.fromkeys(["data.task_order", "data.remove", "data.remove_classes", "data.retire_classes"], PLAIN),
    **dict.fromkeys(["data.source", "data.source_args", "data.benchmark", "data.benchmark_args"], PLAIN),
    **dict.fromkeys(["data.num_tasks", "data.classes_per_task", "data.class_order", "data.splits"], PLAIN),
    **dict.fromkeys(["data.corruptions", "data.mean", "data.std", "data.blurry", "data.run"], PLAIN),
    **dict.fromkeys(["data.truths", "theory.versus"], CLASS),
    # Released sweeps' keys hold the first five in this order.
    **dict.fromkeys(["trainer.precision", "trainer.accumulate_grad_batches"], RECORDED | DECISIVE),
    **dict.fromkeys(["trainer.gradient_clip_val", "trainer.gradient_clip_algorithm"], RECORDED | DECISIVE),
    **dict.fromkeys(["trainer.callbacks", "trainer.plugins", "trainer.devices", "trainer.num_nodes"], DECISIVE),
    **dict.fromkeys(["trainer.sync_batchnorm", "trainer.deterministic", "trainer.benchmark"], DECISIVE),
    **dict.fromkeys(["ckpt_path", "run_dir", "extend", "accept_changed_code", "config"], UNSAVED),
}


def flags(trait: Trait) -> tuple[str, ...]:
    return tuple(flag for flag, traits in SETTINGS.items() if trait in traits)


def names(trait: Trait) -> tuple[str, ...]:
    """The last part of each flag."""
    return tuple(flag.rpartition(".")[2] for flag in flags(trait))
