"""Writes what a release stores and computes, for test_release.py. Run it with that release installed:

python tests/pin_release.py tests/release/COMMIT
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from support import Digits, Killed, cli, customers, digit_tasks, on, quiet_trainer, results, write_rows
from torch.nn.functional import cross_entropy

from cl_replay import Concurrent, ReplayLoop, Sequential
from cl_replay.integrations import train_tasks
from cl_replay.replay import Buffer, Objective, OnlineReservoir, RandomOrder, Reservoir
from cl_replay.training import fit_tasks

# In float64, so that another processor's rounding stays far below what the tests allow.
TINY = [
    "--data.source=digits",
    "--data.num_tasks=3",
    "--data.classes_per_task=2",
    "--data.augment=true",
    "--model.backbone=support.TinyNet",
    "--model.backbone.dropout=0.1",
    "--model.buffer=Reservoir",
    "--model.buffer.capacity=20",
    "--model.learning={epochs: 2, batch_size: 100, lr: 0.05, decay_at: [1]}",
    "--model.review={epochs: 2, batch_size: 8}",
    "--trainer.precision=64-true",
    "--trainer.accelerator=cpu",
]
HYBRID = ["--model.replay=Hybrid", "--model.replay.threshold=1", "--model.replay.max_reviews=1"]
CLASS = "--data.scenario=class"
ONLINE = [*TINY, CLASS, "--model.buffer=OnlineReservoir", "--model.retrieval=Uniform"]
HERDING = [*TINY, CLASS, "--model.buffer=Herding", "--model.readout=[NearestMean, Head]"]
PRETRAINED = [
    *TINY,
    CLASS,
    "--data.augment=false",
    "--model.backbone={class_path: Pretrained, init_args: {name: vit}}",
    "--model.freeze_backbone=true",
    "--model.readout=[Ridge, ClassMeans, Head]",
]
LARGE_MEMORY = [
    "--data.num_tasks=5",
    "--model.buffer=Everything",
    "--model.objective=DERPlusPlus",
    "--model.learning.batch_size=400",
]
# The flags of a run, and the step at which it is stopped inside a task.
STOPPED = {
    "distillation": ([*TINY, *HYBRID, "--model.objective=Distillation"], 11),
    "der": ([*TINY, CLASS, "--model.objective=DERPlusPlus", "--model.reestimate_batch_norm=true"], 18),
    "own-classes": ([*TINY, "--model.objective=pin_release.Flagged", "--model.buffer=pin_release.First"], 11),
    "linear": (["--config=linear", "--data.dim=80", "--model.solver=sgd", "--model.learning.epochs=2"], 8),
    "online": ([*ONLINE, "--model.objective=DERPlusPlus", "--model.evaluate_every=4"], 10),
    "weight-average": ([*TINY, "--model.update=WeightAverage", "--model.learning.keep_optimizer_state=true"], 11),
    "a-gem": ([*TINY, CLASS, "--model.replay=Finetune", "--model.update=AGEM", "--model.update.samples=8"], 10),
    "herding": ([*HERDING, "--model.replay=BalancedReview", "--model.objective=LiveDistillation"], 16),
    "pretrained": (PRETRAINED, 11),
    "ewc": ([*TINY, CLASS, "--model.objective=[EWC, SI]", "--model.evaluate=stage", "--model.metrics=[auroc]"], 10),
    "bic": ([*HERDING, "--model.objective=BiC", "--model.first_task={epochs: 1, batch_size: 100}"], 7),
    "lucir": ([*HERDING, "--model.objective=LUCIR", "--model.head=Cosine"], 10),
    "cls-er": ([*ONLINE, "--model.objective=CLSER", "--model.retrieval=MIR"], 10),
    "gdumb": ([*TINY, CLASS, "--model.replay=GDumb"], 3),
    "sidecar": ([*TINY, CLASS, *LARGE_MEMORY], 22),
}
PARENT = [
    *TINY,
    CLASS,
    "--data.num_tasks=2",
    "--data.class_order=[0, 1, 2, 3]",
    "--model.objective=DERPlusPlus",
    "--model.update=WeightAverage",
    "--model.learning.keep_optimizer_state=true",
]
EXTENSION = ["--data.source=digits", "--data.class_order=[4, 5]"]
FORK = "--model.replay=Sequential"
SHORT = ["--model.learning.epochs=1", "--trainer.precision=64-true", "--trainer.accelerator=cpu"]
ON_DIGITS = [*SHORT, "--data.source=digits", "--data.classes_per_task=2", "--model.review.epochs=1"]
TABLE = [
    "--config=table",
    "--data.label=outcome",
    "--data.id=customer",
    "--data.ignore=[date]",
    "--model.backbone.hidden=[4]",
    *SHORT,
]
# At a higher rate, a ResNet magnifies a difference in the last bit of its initial weights.
NARROW = ["--model.backbone.width=2", "--model.learning.lr=1e-4", "--model.review.lr=1e-5"]
CONFIGS = {
    "demo": ["--config=demo", *SHORT, *NARROW, "--model.learning.batch_size=100"],
    "cifar100-cpu": ["--config=cifar100-cpu", *ON_DIGITS, *NARROW],
    "cifar100-best": ["--config=cifar100-best", *ON_DIGITS, *NARROW],
    "split-mnist": ["--config=split-mnist", *ON_DIGITS, CLASS, "--model.backbone.hidden=[8]"],
    "linear": ["--config=linear"],
    "er-ace": [*TINY, CLASS, "--model.objective=ERACE", "--model.learning.mixing=share"],
    "joint": [*TINY, "--model.replay=Joint", "--model.learning.mixing=share"],
    "permuted": [*TINY, "--data.kind=permuted", "--data.validation=0.2", "--model.replay=RandomSplit"],
}
SWEEP = """\
base: demo
seeds: 2
set:
  model.backbone: {class_path: MLP, init_args: {hidden: [4]}}
  model.learning: {epochs: 1, batch_size: 100, lr: 0.1}
  data.num_tasks: 2
  data.classes_per_task: 2
  trainer.precision: 64-true
  trainer.accelerator: cpu
variants:
  concurrent: {model.replay: Concurrent}
  hybrid: {model.objective: Distillation}
"""
SELECTING = SWEEP.replace("seeds: 2", "seeds: 1\nselect: {seeds: 1}\ngrid: {model.learning.momentum: [0.0, 0.8]}")


class Flagged(Objective):
    """A user's objective. The pinned runs had the flags `stores_logits` and `distils` in place of the two hooks."""

    needs_old_heads = True

    def on_store(self, view):
        return {"stored": view.collect(lambda batch: batch.logits)}

    def before_task(self, view):
        return {"recorded": view.collect(lambda batch: batch.old_heads)} if view.learned else {}

    def loss(self, batch):
        loss = cross_entropy(batch.logits, batch.y)
        if (stored := batch.columns.get("stored")) is not None:
            loss += 0.1 * torch.where(stored.isfinite(), batch.logits - stored, 0).square().mean()
        if batch.old_heads is not None:
            loss += (batch.old_heads - batch.columns["recorded"]).square().mean()
        return loss


class First(Buffer):
    def choose(self, offer):
        return [*offer.kept, torch.arange(7)]


def outcome(folder):
    """A finished run's results, kept samples, and the sum of each weight's absolute values."""
    saved = torch.load(Path(folder, "last.ckpt"), weights_only=True)
    found = {name: value for name, value in results(folder).items() if name not in ("train_seconds", "versions")}
    return {
        **found,
        "kept": [positions.tolist() for positions in saved["cl_replay"]["memory"]["kept"]],
        "weights": sizes_of(saved["state_dict"]),
    }


def new_loop():
    return ReplayLoop(Sequential(RandomOrder()), Reservoir(6), seed=3)


def loop_task(task):
    return [[10 * task + row, row % 2] for row in range(10)]


def rest_of_loop(loop):
    return [
        [stage.is_review, list(stage)] for task in range(loop.task, 4) for stage in loop.stages(loop_task(task))
    ]


def new_online_loop():
    return ReplayLoop(Concurrent(), OnlineReservoir(6), seed=3, collate=list)


def rest_of_online_loop(loop):
    return [list(stage.batches(3)) for task in range(loop.task, 3) for stage in loop.stages(loop_task(task))]


def save_vit(folder):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, initializer_range=0.2, **sizes)
    transformers.ViTModel(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)


def write_tables():
    write_rows("january.csv", customers(60))
    write_rows("february.csv", customers(60, seed=1, month=2))


def fit_own_module(folder, *callbacks):
    torch.manual_seed(0)
    module, (train, test) = Digits(), digit_tasks(3)

    def trainer(stage):
        return quiet_trainer(*callbacks, max_epochs=2)

    return fit_tasks(module, new_loop(), train, test, trainer, folder, batch_size=8), module


def train_language_model(folder, killed_at=None):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

    class Kill(TrainerCallback):
        steps = 0

        def on_step_begin(self, *args, **kwargs):
            Kill.steps += 1
            if Kill.steps == killed_at:
                raise Killed

    def trainer(stage):
        options = {"learning_rate": 0.01, "num_train_epochs": 2, "per_device_train_batch_size": 4, "seed": 3}
        options |= {"save_steps": 2, "report_to": "none", "use_cpu": True}
        return Trainer(model, TrainingArguments("trainer", **options), train_dataset=stage, callbacks=[Kill()])

    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_positions": 6, "n_embd": 4, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=1))
    texts = [(10 * task + torch.randint(10, (12, 6))).tolist() for task in range(2)]
    sets = [[{"input_ids": text, "labels": text} for text in task] for task in texts]
    return train_tasks(trainer, new_loop(), sets, sets, folder), model


def sizes_of(weights):
    return {name: float(x.double().abs().sum()) for name, x in weights.items()}


def write_own_code(target, expected):
    """`fit_tasks` and `train_tasks`, each killed in its second task."""

    def kill(module):
        stages.append(1)
        if len(stages) == 3:
            raise Killed

    stages = []
    with suppress(Killed):
        fit_own_module("fit-tasks", on("on_fit_start", kill))
    with suppress(Killed):
        train_language_model("train-tasks", killed_at=10)
    for name in ("fit-tasks", "train-tasks", "trainer/checkpoint-2"):
        shutil.copytree(name, target / "own-code" / name, ignore=shutil.ignore_patterns(".*", "*.bin"))
    note = target / "own-code" / "train-tasks" / "stage-checkpoint.json"
    note.write_text(note.read_text().replace(str(Path.cwd()), "FOLDER"))
    for name, call in (("fit-tasks", fit_own_module), ("train-tasks", train_language_model)):
        card, model = call(name)
        expected[name] = {"matrix": card.matrix, "weights": sizes_of(model.state_dict())}


def write_table_run(target, expected):
    write_tables()
    cli("fit", *TABLE, "--data.source=january.csv", "--run_dir=table", "--wandb", "--wandb_args.project=pinned")
    shutil.copytree("table", target / "table", ignore=shutil.ignore_patterns(".*", "*.csv", "wandb"))
    Path("january.csv").unlink()  # The test cannot have it in the same place.
    cli("fit", "--extend=table", "--data.source=february.csv", "--wandb=false", "--run_dir=next")
    expected["table"] = {key: x for key, x in outcome("next").items() if key not in ("settings", "data_summary")}


def write(target):
    expected = {"resumed": {}, "configs": {}}
    save_vit("vit")
    write_own_code(target, expected)
    write_table_run(target, expected)
    for name, (flags, step) in STOPPED.items():
        cli("fit", *flags, f"--run_dir={name}", f"--trainer.max_steps={step}")
        shutil.copy(f"{name}/last.ckpt", target / f"{name}.ckpt")
        for sidecar in Path(name).glob("last.ckpt.*.data"):
            shutil.copy(sidecar, target)
        cli("fit", f"--ckpt_path={name}/last.ckpt", "--trainer.max_steps=-1")
        expected["resumed"][name] = outcome(name)

    cli("fit", *TINY, "--run_dir=parent", "--keep_task_checkpoints=true")
    shutil.copy("parent/task-0.ckpt", target / "task-0.ckpt")
    cli("fit", "--ckpt_path=parent/task-0.ckpt", FORK, "--run_dir=fork")
    expected["fork"] = outcome("fork")

    cli("fit", *PARENT, "--run_dir=finished")
    shutil.copytree("finished", target / "finished", ignore=shutil.ignore_patterns(".*", "*.csv"))
    cli("fit", "--extend=finished", *EXTENSION, "--run_dir=extended")
    expected["extended"] = outcome("extended")
    cli("fit", "--extend=finished", *EXTENSION, "--run_dir=extension", "--trainer.max_steps=4")
    shutil.copy("extension/last.ckpt", target / "extension.ckpt")

    for name, flags in CONFIGS.items():
        cli("fit", *flags, f"--run_dir=config-{name}")
        expected["configs"][name] = outcome(f"config-{name}")

    (target / "sweep.yaml").write_text(SWEEP)
    cli("sweep", target / "sweep.yaml", "--output=sweep", "--jobs=2")
    shutil.copytree("sweep", target / "sweep", ignore=shutil.ignore_patterns(".*", "*.log", "*.csv"))
    cli("report", "sweep", f"--output={target / 'report.csv'}")

    (target / "selecting.yaml").write_text(SELECTING)
    cli("sweep", target / "selecting.yaml", "--output=selecting")
    shutil.copytree(
        "selecting", target / "selecting", ignore=shutil.ignore_patterns(".*", "*.log", "*.csv", "*.*pt")
    )

    loop = new_online_loop()
    for stage in loop.stages(loop_task(0)):
        list(stage.batches(3))
    batches = next(loop.stages(loop_task(1))).batches(3)
    next(batches), next(batches)
    torch.save(loop.state_dict(), target / "online-loop.pt")
    expected["online loop"] = rest_of_online_loop(loop)

    loop = new_loop()
    for task in range(2):
        list(loop.stages(loop_task(task)))
    stages = loop.stages(loop_task(2))
    next(stages), next(stages)
    torch.save(loop.state_dict(), target / "loop.pt")
    expected["loop"] = rest_of_loop(loop)
    del expected["extended"]["settings"]["data"]["init_args"]["run"]  # A path on this machine.
    (target / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(parents=True)
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write(folder)
