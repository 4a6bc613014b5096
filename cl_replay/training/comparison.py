"""Whether a run may go on from a checkpoint, or be tested with it."""

import warnings
from typing import Any

from cl_replay.content import CODE, FILES, IMPORT_PATHS, UNKNOWN
from cl_replay.errors import UsageError, require
from cl_replay.replay.learner import Learner
from cl_replay.setting_table import FORKS, PREDICTS, flags
from cl_replay.settings import describe, differences, without_added_defaults

Changes = dict[str, tuple[Any, Any]]


def check_data(saved: dict[str, Any], settings: dict[str, Any], fingerprint: str) -> None:
    old, new = (each["data"]["init_args"].get("source") for each in (saved["settings"], settings))
    cause = f"data.source was {old!r} and is now {new!r}" if old != new else "its content has changed"
    require(saved["fingerprint"] == fingerprint, f"the data differs from the checkpoint's: {cause}")


def check_layer_names(saved: dict[str, Any], own: dict[str, Any]) -> None:
    """Of two state dicts. An extension would leave a renamed layer with its random weights."""
    prefix = "network.backbone."
    old, new = ({name for name in weights if name.startswith(prefix)} for weights in (saved, own))
    if old - new and new - old:
        raise UsageError(
            f"the backbone has {min(new - old)} where the checkpoint has other layers, such as {min(old - new)}: "
            "it was written with another version of the backbone's library or code, which it needs"
        )


def check_for_inference(saved: dict[str, Any], settings: dict[str, Any]) -> None:
    """`settings` may hold just the model or the data."""
    changed = _changed_settings({part: saved["settings"][part] for part in settings}, settings)
    changed.pop("model.backbone.weights", None)  # The checkpoint's replace them.
    _refuse({name: pair for name, pair in changed.items() if name.startswith(("data", *flags(PREDICTS)))})


def check_for_training(
    saved: dict[str, Any], settings: dict[str, Any], content: dict[str, str], is_fork: bool, any_code: bool
) -> Changes:
    """Returns the changes that are allowed: those of a fork, and with `any_code` those of code."""
    changed = _changed_settings(saved["settings"], settings)
    before = saved["content"]
    if "model.backbone.weights" in before.keys() & content.keys():
        changed.pop("model.backbone.weights", None)  # Its digest vouches for it, so the file may move.
    allowed = {name: pair for name, pair in changed.items() if is_fork and name.startswith(flags(FORKS))}
    _refuse({name: pair for name, pair in changed.items() if name not in allowed})
    # A file that is gone has no digest now, and is not needed.
    edited = {
        name: (before.get(name), now)
        for name, now in content.items()
        if before.get(name) != now
        and UNKNOWN not in (before.get(name), now)
        and not name.startswith(tuple(allowed))
    }
    unknown = [name for name, pair in edited.items() if saved["format"] == 1 or _is_of_another_kind(name, *pair)]
    edited = {name: pair for name, pair in edited.items() if name not in unknown}
    refused = [name for name in edited if not (any_code or (is_fork and name.startswith(flags(FORKS))))]
    require(
        not refused,
        f"the code, file or attributes of {', '.join(refused)} differ from the checkpoint's: restore them, or "
        "go on with --accept_changed_code true (model.accept_changed_code = True), which the results then record",
    )
    if unknown:
        warnings.warn(
            f"the code or files of {', '.join(unknown)} cannot be compared with those of this checkpoint, which is "
            "from an earlier release: going on as if they were the same",
            stacklevel=2,
        )
    return allowed | edited


def check_fork(saved: dict[str, Any], learner: Learner) -> None:
    """Refuse a strategy that could not do what it claims from the parent's weights and memory."""
    strategy, name = learner.strategy, type(learner.strategy).__name__
    require(
        strategy.learns_in_turn or strategy.from_scratch,
        f"{name} trains once from the initial weights, so it cannot go on from another run's: start a new run",
    )
    require(
        all(plan.trains for plan in learner.plans),
        f"the parent run put training off, and {name} would take its tasks for learned: start a new run",
    )
    kept_by = saved.get("buffer", saved["settings"]["model"]["init_args"].get("buffer"))
    require(
        kept_by in (None, describe(learner.memory.buffer)),
        f"{name} needs another memory than the one that the parent run kept: start a new run",
    )


def _is_of_another_kind(name: str, before: str | None, now: str) -> bool:
    """Whether an earlier release made this digest in another way, or made none."""
    if now.startswith(CODE) and not (before or "").startswith(CODE):
        return True
    if before is None:
        return now.startswith(FILES) or name.endswith(IMPORT_PATHS) or not name.startswith("model")
    return now.startswith((CODE, FILES)) and not before.startswith((CODE, FILES))


def _changed_settings(old: dict[str, Any], new: dict[str, Any]) -> Changes:
    changed = differences(without_added_defaults(old), without_added_defaults(new))
    # The fingerprint vouches for the data, so it may move.
    return {name: pair for name, pair in changed.items() if not name.startswith(("data.source", "data.run"))}


def _refuse(changed: Changes) -> None:
    texts = [f"{name} was {old!r} and is now {new!r}" for name, (old, new) in changed.items()]
    require(not texts, f"the settings differ from the checkpoint's: {'; '.join(texts)}")
