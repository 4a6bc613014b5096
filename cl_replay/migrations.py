"""Brings what earlier releases stored up to today's formats. No other code knows that those formats existed."""

import copy
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from cl_replay.errors import require

Stored = dict[str, Any]
KEY = "cl_replay"
TASK_STRIDE = 2**32
INCOMPARABLE = " #unknown"
"""Takes the place of the digest of a transform object, which was made from its bytecode."""
_OBJECT_DIGEST = re.compile(r' #[0-9a-f]{10}(?=")')

MOVED = {"ExtendedStream": "cl_replay.extension.stream.ExtendedStream"}
EARLIER_DEFAULTS: dict[str, dict[str, tuple[Any, Any]]] = {
    "Classifier": {"reestimate_batch_norm": (False, None)},
    "AGEM": {"projects": ("gradient", "step")},
    "Ridge": {"class_weight": (None, "auto")},
    "TaskStream": {"holdout": ("rows", None)},
    "ExtendedStream": {"holdout": ("rows", None)},
}
"""For each of our classes, the arguments whose default has changed: what it was, and what it is."""
ADDED_DEFAULTS: dict[str, Any] = {
    "model.readout": "Head",
    "model.head": "Linear",
    "model.outputs": "seen",
    "data.blurry": 0.0,
    "model.update.projects": "gradient",
}
"""The settings that the first release lacked, each with the value that means what it did, unless that is None."""


# Settings.


def settings(stored: Any, replaces_new_defaults: bool = False) -> Any:
    """An earlier release's settings or config, with today's class paths and the defaults that it had spelt out.

    With `replaces_new_defaults`, they are today's settings for a sweep that an earlier release began.
    """
    stored = copy.deepcopy(stored)
    objects = list(_our_objects(stored))
    for kind, described in objects:
        described["class_path"] = MOVED.get(kind, described["class_path"])
        for name, (earlier, today) in EARLIER_DEFAULTS.get(kind, {}).items():
            arguments = described.setdefault("init_args", {})
            if name not in arguments or (replaces_new_defaults and arguments[name] == today):
                arguments[name] = earlier
        if kind == "TaskStream" and "Pretrained" not in dict(objects):  # That backbone normalises its own input.
            _standardize_by_all(described["init_args"])
    return stored


def without_added_defaults(value: Any) -> Any:
    """Settings or a config as the first release would have written them, so that all releases' compare equal."""
    value = copy.deepcopy(value)
    for _, described in _our_objects(value):
        arguments = described.get("init_args", {})
        for flag, default in ADDED_DEFAULTS.items():
            name = flag.rpartition(".")[2]
            if default in (arguments.get(name), _our_class(arguments.get(name))):
                del arguments[name]
    return value


def config(stored: Stored) -> Stored:
    """A `config.yaml`. One that a user has written names no format, and gets today's defaults."""
    return settings(stored) | {"format": 2} if stored.get("format") == 1 else stored


def results(stored: Stored) -> Stored:
    return stored if stored.get("revision", 0) > 1 else stored | {"settings": settings(stored["settings"])}


def _standardize_by_all(data: Stored) -> None:
    """That was the default, for all samples that were standardised."""
    is_unset = all(data.get(name) is None for name in ("standardize", "mean", "benchmark", "text"))
    if is_unset and str(data.get("axes")).upper() != "NT":
        data["standardize"] = "all"


def _our_class(value: Any) -> str | None:
    match value:
        case {"class_path": str(path)} if path.startswith("cl_replay."):
            return path.rpartition(".")[2]
    return None


def _our_objects(value: Any) -> Iterator[tuple[str, Stored]]:
    """The description of each object of one of our classes, at any depth, with that class's name."""
    if kind := _our_class(value):
        yield kind, value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _our_objects(item)


# Checkpoints.


def checkpoint(whole: Stored, path: Path, load: Callable[[Path], Stored]) -> Stored:
    """In place, since Lightning then loads the weights from it. `load` reads a file that lies beside `path`."""
    saved = whole[KEY]
    if saved["format"] == 1:
        _from_format_1(saved)
    if name := saved.pop("sidecar", None):  # What was constant in a task could lie in a second file.
        beside = path.resolve().with_name(name)
        require(beside.is_file(), f"{path} is from an unfinished run, and needs the file {name} beside it")
        saved |= load(beside)
        whole["state_dict"] |= saved.pop("frozen_weights", {})
    if saved["format"] < 4:
        _from_format_3(saved)
        if text := whole.get("cl_replay_config"):
            whole["cl_replay_config"] = yaml.safe_dump(config(yaml.safe_load(text)), sort_keys=False)
    return whole


def _from_format_1(saved: Stored) -> None:
    """It had a field for DER++'s logits and one for Distillation's answers, which are now columns."""
    import torch  # Here, since reports read results without it.

    logits, teacher, kept = saved.pop("stored_logits", []), saved.pop("teacher", None), saved["memory"]["kept"]
    stored = {task: (positions, {"stored": x}) for task, (positions, x) in enumerate(logits) if len(x)}
    recorded = {
        task: (kept[task] if task < len(kept) else torch.arange(len(x)), {"recorded": x})
        for task, x in (teacher["recorded"] if teacher else {}).items()
    }
    saved |= {
        "content": {},
        "initial_weights": {},
        "layout": json.dumps(saved.get("layout")),
        "method": {"states": {}, "fitted": {}},
        "method_constants": {"stored_columns": stored, "task_columns": recorded, "teacher": None},
    }


def _from_format_3(saved: Stored) -> None:
    """Format 2 differs from it only in lacking some fields."""
    saved["settings"] = settings(json.loads(_OBJECT_DIGEST.sub(INCOMPARABLE, json.dumps(saved["settings"]))))
    saved["layout"], count = _OBJECT_DIGEST.subn(INCOMPARABLE, saved.get("layout", "null"))
    if count:
        saved["fingerprint"] = None  # That of lazy images depends on their test transform's digest.
    saved["layout"] = json.dumps(_layout(json.loads(saved["layout"])))
    saved.setdefault("buffer", saved["settings"]["model"]["init_args"].get("buffer"))
    saved["history"] = json.dumps({"revision": 0} | json.loads(saved["history"]))
    # Code and folders were digested in another way, so only those of single files still compare.
    saved["content"] = {
        x: digest for x, digest in saved["content"].items() if x.endswith("weights") and "-" not in digest
    }
    saved["network"] = {name: saved.pop(name, None) for name in ("blueprint", "frozen_parameters", "frozen_layers")}
    saved.pop("frozen", None)
    saved["memory"] = _memory(saved["memory"])
    if constants := saved.pop("method_constants", None):
        stored = constants["stored_columns"].items()
        if by_slot := constants.get("slot_columns"):
            tasks, positions, _ = saved["memory"]["slots"]["held"]
            stored = [(tasks, (positions, by_slot))]
        saved["method"] |= {
            "states": saved["method"]["states"] | constants.get("readout_states", {}),
            "stored_columns": _columns(stored),
            "task_columns": _columns(constants["task_columns"].items()),
            "held_out": constants.get("held_out", {}),
            "teacher": constants["teacher"],
        }
    saved["format"] = 4


def _memory(state: Stored) -> Stored:
    """With many tasks, the positions of all were joined in one tensor."""
    return state | {"kept": state["kept"].split(state["sizes"])} if "sizes" in state else state


def _layout(layout: Stored | None) -> Stored | None:
    """A table's encoding could not grow, and listed its inputs by kind."""
    if not layout or "numbers" not in (old := layout.get("encoding") or {}):
        return layout
    inputs = [[name, "number", *scale] for name, scale in old["numbers"].items()]
    inputs += [[name, "missing"] for name in old["flags"]]
    inputs += [[name, "is", value] for name, values in old["categories"].items() for value in values]
    kinds = dict.fromkeys(old["numbers"], "number") | dict.fromkeys(old["categories"], "category")
    widths = [len(inputs)] * len(layout["outputs"])
    return layout | {"encoding": {"kinds": kinds, "inputs": inputs, "constants": {}, "widths": widths}}


def _columns(by_task: Iterable[tuple[Any, tuple[Any, Stored]]]) -> list[Stored]:
    """They were held for each task, or for each slot of an online buffer."""
    return [{"keys": task * TASK_STRIDE + positions, "values": values} for task, (positions, values) in by_task]


# Sweeps.


def sweep_runs(root: Path) -> dict[Path, Stored]:
    """The folders and configs of an earlier release's runs in a sweep. Their keys had 10 digits, and today's 12."""
    files = sorted(root.glob("*-seed*-??????????/config.yaml"))
    return {file.parent: config(yaml.safe_load(file.read_bytes())) for file in files}


def is_same_run(
    results: dict[str, Any], content: dict[str, str], source: Any, content_id: str, fingerprint: Callable[[], str]
) -> bool:
    """Whether one of `sweep_runs` used no code of the user's, and recorded no other files or data than these.

    Args:
        results: The run's `results.json`, or nothing if that cannot be read.
        content: Today's digests of the code and the files that the settings name.
        source: Today's `data.source`.
        content_id: Today's digest of the data, which is empty for a named source.
        fingerprint: Lays out today's tasks, and returns their checksum. It is slow, so it is the last resort.
    """
    uses_own_code = any(digest.startswith("source-") for digest in content.values())
    if not results or uses_own_code or not results.get("content", {}).items() <= content.items():
        return False
    if not content_id:
        return results["settings"]["data"]["init_args"].get("source") == source
    if results.get("source_fingerprint"):
        return content_id in (results["source_fingerprint"], results["data_fingerprint"])
    return fingerprint() == results["data_fingerprint"]


# Other files.


def stored_memory(content: Stored) -> Stored:
    """A `memory.pt`. Formats 1 and 2 held no ids and no lazy images, and format 3 no ids of test rows."""
    if content["format"] < 4:
        content["increments"] = content.pop("deliveries")
        content["seen"] = {
            name: content.pop(name) for name in content.keys() & {"trained", "tested", "trained_ids"}
        }
        for increment in content["increments"]:
            increment["settings"]["holdout"] = "rows"
    return {"file_sizes": None, "ids": 0 * content["y"], **content}


def loop_state(state: Stored) -> Stored:
    """Formats 1 and 2 name no `method`, which is then None, and hold no scorecard's `matrices`."""
    if state["format"] == 1:
        state = {**state, "task": len(state["samples"]), "initial_weights": {}, "class_numbers": {}}
    may_repeat = len(state["plans"]) > state["task"]
    state = {"method": None, "matrices": None, "other_scores": {}, "may_repeat": may_repeat, **state}
    for part in ("matrices", "other_scores"):  # Up to format 3, a scorecard's name began with its number of tasks.
        state[part] = state[part] and {re.sub(r"^\[\d+, ", "[", name): x for name, x in state[part].items()}
    return {"records": [], "random_sets": [], **state, "memory": _memory(state["memory"])}


def trainer_state(state: Stored) -> Stored:
    """The `state.pt` of `fit_tasks` and `train_tasks`. Format 1 recorded fewer settings, and other digests."""
    if state["format"] > 1:
        return state
    call = {name: x for name, x in state["call"].items() if name != "model.own"}
    # In `train_tasks`, all stages had one seed and one folder, and the loss was the trainer's mean over batches.
    extra = state["extra"] | {"shares_seed": True, "has_batch_means": "samples_trained" in state["extra"]}
    for part in ("matrices", "other_scores"):  # The scorecard's name held its settings.
        state["loop"][part] = {re.sub(r"\{.*\}", "{}", name): x for name, x in state["loop"][part].items()}
    return state | {"call": call, "extra": extra, "digests": {}, "is_partial": True, "is_complete": False}
