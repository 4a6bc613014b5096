"""A finished run's checkpoint, grown to the tasks and outputs of its extension."""

import json
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cl_replay.errors import require
from cl_replay.training import checkpoints

HEADS = ("heads.weight", "heads.bias")


def grown_checkpoint(parent: dict[str, Any], module: Any) -> dict[str, Any]:
    """As if `module` had written it at a fork point. New outputs keep the weights that `module` gave them."""
    saved, own = parent[checkpoints.KEY], module.state_dict()
    require(
        saved["initial_weights"] or not module.replay.from_scratch,
        f"{type(module.replay).__name__} needs the initial weights, which the parent run did not keep",
    )
    before, now = parent["state_dict"]["network.hidden"].shape[1], own["network.hidden"].shape[1]
    weights = dict(parent["state_dict"], **{"network.hidden": own["network.hidden"]})
    for name in (f"network.{name}" for name in HEADS if f"network.{name}" in own):
        weights[name] = torch.cat([weights[name], own[name][before:].to(weights[name])])

    def more_rows(rows: Tensor) -> Tensor:
        return torch.cat([rows, rows.new_zeros(now - before, *rows.shape[1:])])

    def wider(columns: dict[str, Tensor]) -> dict[str, Tensor]:
        """Columns that have an entry for each output, such as DER++'s logits."""
        return {
            name: pad(x, (0, now - before), value=-torch.inf)
            if x.shape[1:] == (before,) and x.is_floating_point()
            else x
            for name, x in columns.items()
        }

    states = {
        key: {name: more_rows(x) if name.endswith(HEADS) else x for name, x in state.items()}
        for key, state in saved["method"]["states"].items()
    }
    constants = dict(saved["method_constants"])
    constants["stored_columns"] = {
        task: (at, wider(own)) for task, (at, own) in constants["stored_columns"].items()
    }
    constants["slot_columns"] = wider(constants.get("slot_columns", {}))
    optimizer = saved["optimizer"] or {"kept": {}, "current": None}
    kept = {slot: _grown_optimizer(state, module, slot.split()[0]) for slot, state in optimizer["kept"].items()}
    grown = {
        "settings": {**saved["settings"], "data": module.settings()["data"]},
        "fingerprint": module.stream.fingerprint,
        "layout": json.dumps(vars(module.layout)),
        "history": json.dumps(_longer_history(json.loads(saved["history"]), module.history.test_sizes)),
        "method": {"states": states, "fitted": {}},
        "method_constants": constants,
        "optimizer": {"kept": kept, "current": None},
    }
    return {checkpoints.KEY: saved | grown, checkpoints.FORK_POINT: True, "state_dict": weights}


def _grown_optimizer(state: dict[Any, Any], module: Any, kind: str) -> dict[Any, Any]:
    numbered = [p for group in module.parameter_groups(module.recipes[kind]) for p in group["params"]]
    parameters = dict(enumerate(numbered)) | dict(module.named_parameters())

    def grown(value: Any, like: Tensor) -> Any:
        if not isinstance(value, Tensor) or value.ndim != like.ndim or len(value) in (1, len(like)):
            return value
        return torch.cat([value, value.new_zeros(len(like) - len(value), *value.shape[1:])])

    return {
        number: {name: grown(x, parameters[number]) for name, x in own.items()} for number, own in state.items()
    }


def _longer_history(history: dict[str, Any], test_sizes: list[int]) -> dict[str, Any]:
    def longer(row: list[float | None]) -> list[float | None]:
        return row + [None] * (len(test_sizes) - len(row))

    known = history.get("test_sizes", [])
    # Without every test set nothing more is measured inside tasks, and the old measurements alone would mislead.
    during = history.get("during", []) if all(test_sizes) else []
    return history | {
        "matrix": list(map(longer, history["matrix"])),
        "other_matrices": {
            name: list(map(longer, rows)) for name, rows in history.get("other_matrices", {}).items()
        },
        "after_stage": [each | {"row": longer(each["row"])} for each in history["after_stage"]],
        "test_sizes": known + test_sizes[len(known) :],
        "untrained": [],  # The untrained network never saw the new tasks.
        "during": [each | {"step": each["step"] - during[-1]["step"]} for each in during],  # Steps count anew.
    }
