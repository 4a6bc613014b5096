"""Turns a sweep into runs. Each variant is parsed as `fit` would parse it, so mistakes are refused at once."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from pathlib import Path
from typing import Any

import yaml
from more_itertools import always_iterable

from cl_replay import migrations
from cl_replay.cli.arguments import configs_first, joined
from cl_replay.common.files import read_yaml_value
from cl_replay.errors import UsageError, require, require_choice
from cl_replay.experiments.function import resolve_function
from cl_replay.experiments.grid import Settings, as_text
from cl_replay.experiments.identity import Folders, Resolved, ResolvedFit
from cl_replay.experiments.job import Run
from cl_replay.experiments.naming import full_name
from cl_replay.experiments.runs import TUNING, Choice
from cl_replay.experiments.sweep import Sweep
from cl_replay.results.metric_table import metrics_for


@dataclass
class Planner:
    sweep: Sweep
    root: Path
    """The sweep's folder."""

    @cached_property
    def keeps_earlier_defaults(self) -> bool:
        """A sweep that an earlier release began does, so that all seeds of a variant have the same settings."""
        return any(map(migrations.sweep_runs, (self.root, self.root / TUNING)))

    def tuning_runs(self) -> list[Run]:
        return self._runs(self.sweep.candidates, {}, is_tuning=True)

    def reported_runs(self, choices: list[Choice]) -> list[Run]:
        """The runs that the table shows. A variant that is tuned has none until its point is chosen."""
        chosen = {(x["condition"], x["variant"]): x["tried"][x["chosen"]]["settings"] for x in choices}
        variants = {
            name: own for name, own in self.sweep.variants.items() if choices or name not in self.sweep.grids
        }
        return self._runs(variants, chosen, is_tuning=False)

    def _runs(self, variants: dict[str, Settings], chosen: dict[Any, Settings], is_tuning: bool) -> list[Run]:
        """The runs of these variants in every condition. They come seed by seed, so that pairs finish early."""
        seeds = self.sweep.tuning_seeds if is_tuning else self.sweep.seeds
        folders, runs = Folders(self.root / TUNING if is_tuning else self.root), []
        for condition, variant in product(self.sweep.conditions, variants):
            own = variants[variant] | chosen.get((condition, variant), {})
            name = full_name(condition, variant)
            label = re.sub(r"[^\w.]+", "-", name).strip("-.")[:60] or "run"
            try:
                found = self._resolve(name, self.sweep.conditions[condition], own, is_tuning)
                for seed in seeds:
                    folder = folders.find(found, seed, label)
                    runs.append(Run(condition, variant, seed, found.config, folder, found.stamps))
            except UsageError as error:
                raise UsageError(f"variant {name}: {error}") from error
        return sorted(runs, key=lambda run: run.seed)

    def _resolve(self, name: str, condition: Settings, own: Settings, is_tuning: bool) -> Resolved:
        """Later settings win, and the command line beats them all."""
        file = self.sweep.file
        if not file.function:
            return self._resolve_fit(name, [{"config": file.base} | file.set, condition, own], is_tuning)
        settings = file.set | condition | own | _settings_of(self.sweep.flags)
        validation = self.sweep.select.validation if is_tuning else None
        return resolve_function(file.function, self.sweep.path.parent, settings, validation)

    def _resolve_fit(self, name: str, layers: list[Settings], is_tuning: bool) -> Resolved:
        from lightning.pytorch import seed_everything

        from cl_replay.cli.parser import StreamCLI

        flags = [flag for layer in layers for flag in self._flags(layer)]
        cli = StreamCLI("fit", "", flags + configs_first(self.sweep.flags), in_order=True)
        self._require_sweepable(cli.config)
        model = cli.build("model")  # Bad settings are refused before any run starts.
        if is_tuning:
            self._prepare_tuning(cli.config["data"], model)
        config = yaml.safe_load(cli.config_text())
        if self.keeps_earlier_defaults:
            config = migrations.settings(config, replaces_new_defaults=True)
        job_type = f"{self.sweep.path.stem} tuning" if is_tuning else self.sweep.path.stem
        config["wandb_args"] = {"group": name, "job_type": job_type} | config["wandb_args"]

        def build_stream(seed: int) -> Any:
            seed_everything(seed, verbose=False)
            return cli.build("data")

        return ResolvedFit(config, build_stream)

    def _prepare_tuning(self, data: Any, model: Any) -> None:
        """Holds out the validation split, and refuses a metric that the settings rule out."""
        select, scenario = self.sweep.select, data.get("init_args.scenario")
        # Another seed of a RegressionStream draws other samples, and its errors are exact.
        if data.class_path != "cl_replay.data.RegressionStream":
            require(
                "init_args.validation" in data, f"select needs a validation split, which {data.class_path} lacks"
            )
            data["init_args.validation"] = select.validation
        require(model.evaluate != "never", "select needs model.evaluate, which is never")
        measured = [
            metric.key
            for metric in metrics_for(model.measure, model.asked_metrics)
            # If the scenario is unset, the data chooses it.
            if (not scenario or metric.exists_in(scenario))
            and (metric.also_takes != "during" or model.evaluate_every)
        ]
        if select.metric:
            require_choice("select.metric, among those that runs with these settings have", select.metric, measured)

    def _flags(self, layer: Settings) -> list[str]:
        """Configs come first, so that flags beat them."""
        require("seed_everything" not in layer, "a sweep sets seed_everything itself")
        flags = []
        for name in always_iterable(layer.get("config")):
            beside = self.sweep.path.parent / str(name)
            flags.append(f"--config={beside if beside.is_file() else name}")
        return flags + [f"--{key}={as_text(value)}" for key, value in layer.items() if key != "config"]

    def _require_sweepable(self, config: Any) -> None:
        for flag in ("ckpt_path", "run_dir", "trainer.fast_dev_run"):
            require(not config[flag], f"{flag} is for a single run: use it with cl-replay fit")
        require(
            not (config["wandb"] and (config["wandb_args"].get("id") or os.environ.get("WANDB_RUN_ID"))),
            "with one id, all runs would write into one W&B run: unset WANDB_RUN_ID and wandb_args.id",
        )
        require(
            len(self.sweep.seeds) == 1 or None in map(config.get, ["model.init_args.seed", "data.init_args.seed"]),
            "model.seed and data.seed are both set, so every seed would be the same run: unset one",
        )
        require(
            not (self.sweep.grids and config.get("data.init_args.validation")),
            "select tunes on its own split and reports on the test set: set select.validation, not data.validation",
        )


def require_distinct(runs: list[Run]) -> None:
    """Refuses two variants or conditions that are the same, which shows that a setting has no effect."""
    variants: dict[tuple[str, Path], str] = {}
    folders: dict[str, list[Path]] = {}
    for run in runs:
        first = variants.setdefault((run.condition, run.folder), run.variant)
        require(first == run.variant, f"the variants {first} and {run.variant} come to the same run: drop one")
        folders.setdefault(run.condition, []).append(run.folder)
    for first, second in combinations(folders, 2):
        require(folders[first] != folders[second], f"the conditions {first} and {second} come to the same runs")


def _settings_of(flags: list[str]) -> Settings:
    """A function's arguments, from the command's flags."""
    settings = {}
    for flag in joined(flags):
        require(re.match("--[^=]+=", flag), f"give a function's settings as --name value: {flag}")
        name, value = flag[2:].split("=", 1)
        settings[name] = read_yaml_value(value)
    return settings
