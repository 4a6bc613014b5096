"""The short `--help` of the commands that have more flags than fit on a screen."""

import argparse
from typing import Any

from cl_replay.common.presets import preset_names

OF_FIT = {
    "--config FILE": "a YAML file or a preset's name; a later one overrides an earlier one",
    "--data.source PATH": "a folder of images, a table, an .npz file, or a name such as cifar100",
    "--data.num_tasks N": "the number of tasks to divide the classes among",
    "--data.scenario NAME": "task (a head for each task), class (one growing head) or domain",
    "--model.replay NAME": "Concurrent, Sequential, Hybrid, Finetune or another strategy",
    "--model.buffer NAME": "what is kept: PerClass, Reservoir, Herding or another buffer",
    "--model.objective NAME": "the loss, such as Distillation or DERPlusPlus",
    "--model.backbone NAME": "ResNet18, MLP, Pretrained or your own module",
    "--model.learning.epochs N": "epochs for each task; model.learning has lr and batch_size too",
    "--seed_everything N": "the seed of the weights, the class order and the buffer",
    "--run_dir FOLDER": "where to save the run; by default a new folder in runs/",
    "--ckpt_path FILE": "resume from this checkpoint",
    "--extend FOLDER": "go on from this finished run, with a new --data.source",
    "--wandb": "log to Weights & Biases too",
}
OF_SAMPLES = {flag: text for flag, text in OF_FIT.items() if flag.startswith(("--config", "--data"))}
OF_CHECKPOINT = {"--ckpt_path FILE": "the checkpoint, such as runs/first/last.ckpt"}
OF_THEORY = {
    "--replay NAME": "the strategy: Concurrent, Sequential, Hybrid or another",
    "--versus NAME": "a second strategy, to compare with",
    "--tasks N": "the number of tasks",
    "--dim N": "the number of weights",
    "--samples N": "the number of samples in each task",
    "--memory N": "the number of samples that are kept, or all",
    "--gap X": "the squared distance between any two tasks' true weights",
    "--noise X": "the standard deviation of the noise on the targets",
    "--trials N": "also simulate this many runs",
    "--sweep NAME": "plot against gap, memory, dim or noise, at these --values",
    "--output FILE": "where to save the plot",
    "--json": "print an object, and not a table",
}
MORE_OF_THEORY = "--help_all lists every flag with its default, and --replay.help Hybrid explains a strategy."
MORE_OF_RUNS = (
    "--help_all lists every flag, and --print_config shows every setting. "
    "--model.help Classifier and --data.help TaskStream explain those of the model and the data, "
    "and --model.replay.help Hybrid those of one part."
)


def short_help(command: str, description: str, own_flags: dict[str, dict[str, Any]]) -> str:
    flags = {"fit": OF_FIT, "samples": OF_SAMPLES, "theory": OF_THEORY}.get(command, OF_CHECKPOINT)
    more = MORE_OF_THEORY if command == "theory" else MORE_OF_RUNS
    presets = f" The presets are {', '.join(preset_names())}." if command == "fit" else ""
    parser = argparse.ArgumentParser(f"cl-replay {command}", "%(prog)s [flags]", description, more + presets)
    for flag, text in flags.items():
        name, _, value = flag.partition(" ")
        parser.add_argument(name, metavar=value, help=text)
    for name, options in own_flags.items():
        parser.add_argument(f"--{name}", help=options["help"])
    return parser.format_help()
