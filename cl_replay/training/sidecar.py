"""A file beside `last.ckpt` for what does not change within a task, which is then not written at every epoch."""

from pathlib import Path
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

CONSTANTS = ("memory", "initial_weights", "method_constants")
WANTED = "cl_replay_sidecar"
"""The key under which a checkpoint's writer asks for a sidecar."""
NAME = "sidecar"
FROZEN_WEIGHTS = "frozen_weights"
LEAST_BYTES = 2**16


def split_off(saved: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any] | None:
    """Takes the constants out of our part of a checkpoint, if they would add half as much again as its weights."""
    constants = {key: saved[key] for key in CONSTANTS if key in saved}
    frozen = {name: x for name, x in weights.items() if name.startswith(tuple(saved.get("frozen", ())))}
    if _bytes([constants, frozen]) < max(LEAST_BYTES, (_bytes(weights) - _bytes(frozen)) // 2):
        return None
    for key in constants:
        del saved[key]
    for name in frozen:
        del weights[name]
    return {**constants, FROZEN_WEIGHTS: frozen}


def path_for(checkpoint: Path, version: str) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.{version}.data")


def remove_others(checkpoint: Path, current: Path | None) -> None:
    for path in checkpoint.parent.glob(path_for(checkpoint, "*").name):
        if path != current:
            path.unlink()


def _bytes(tensors: Any) -> int:
    sizes: list[int] = []
    apply_to_collection(tensors, Tensor, lambda tensor: sizes.append(tensor.nbytes))
    return sum(sizes)
