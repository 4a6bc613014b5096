"""A `Trainer` from the command line's flags."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from more_itertools import always_iterable

from cl_replay.errors import UsageError


def build_trainer(options: dict[str, Any], needs_float64: bool) -> Trainer:
    """May change `options`."""
    if needs_float64 and options["accelerator"] == "auto" and MPSAccelerator.is_available():
        options["accelerator"] = "cpu"
    plugins = list(always_iterable(options.get("plugins")))
    devices = options["devices"]
    is_one_device = len(devices) == 1 if isinstance(devices, list) else str(devices) == "1"
    is_one_process = (
        is_one_device and options.get("num_nodes", 1) == 1 and options.get("strategy", "auto") == "auto"
    )
    if is_one_process and not any(isinstance(each, ClusterEnvironment) for each in plugins):
        # It needs nothing of Slurm, whose variables Lightning would check as if for DDP.
        options["plugins"] = [*plugins, LightningEnvironment()]
    try:
        return Trainer(**options)
    except (MisconfigurationException, ValueError, RuntimeError, TypeError) as error:
        raise UsageError(f"trainer: {error}") from error


def inference_trainer(options: Any, needs_float64: bool, precision: str = "32-true") -> Trainer:
    """On one device: the first, if `devices` lists some. `precision` is the one that the run was trained in."""
    chosen = {
        "accelerator": options.accelerator,
        "devices": options.devices[:1] if isinstance(options.devices, list) else 1,
        # Mixed precision is for training alone, so `fit` measured such a run in full precision.
        "precision": precision if precision.endswith("-true") else None,
        "logger": False,
        "enable_progress_bar": False,
    }
    return build_trainer(chosen, needs_float64)
