"""Whether a run may go on from a checkpoint, or be tested with it."""

import warnings
from collections.abc import Iterable
from typing import Any

from cl_replay import migrations
from cl_replay.checkpoints.run_state import RunState
from cl_replay.errors import UsageError, require
from cl_replay.replay.learner import Learner
from cl_replay.settings.content import UNKNOWN
from cl_replay.settings.description import describe, differences
from cl_replay.settings.groups import FORKS_MAY_CHANGE, NEEDED_TO_PREDICT

Changes = dict[str, tuple[Any, Any]]
WEIGHTS_FILE = "model.backbone.weights"


def check_layer_names(saved: Iterable[str], built: Iterable[str]) -> None:
    """Of two state dicts. An extension would leave a renamed layer with its random weights."""
    old, new = ({name for name in names if name.startswith("network.backbone.")} for names in (saved, built))
    if old - new and new - old:
        raise UsageError(
            f"the backbone has {min(new - old)} where the checkpoint has other layers, such as {min(old - new)}: "
            "it was written with another version of the backbone's library or code, which it needs"
        )


def check_for_inference(saved: RunState, settings: dict[str, Any], fingerprint: str | None = None) -> None:
    """`settings` may hold just the model, or just the data, whose `fingerprint` is then needed too."""
    changed = _changed_settings(saved, settings)
    changed.pop(WEIGHTS_FILE, None)  # The checkpoint's weights replace them.
    _refuse({name: pair for name, pair in changed.items() if name.startswith(NEEDED_TO_PREDICT)})
    if fingerprint:
        _check_data(saved, settings, fingerprint)


def check_for_training(
    saved: RunState, settings: dict[str, Any], fingerprint: str, content: dict[str, str], accepts_new_code: bool
) -> list[str]:
    """Returns the changes that are allowed: those of a fork, and those of code if they are accepted."""
    changed, may_change = _changed_settings(saved, settings), FORKS_MAY_CHANGE if saved.is_fork_point else ()
    before = saved.content
    if WEIGHTS_FILE in before and WEIGHTS_FILE in content:
        changed.pop(WEIGHTS_FILE, None)  # Its digest vouches for it, so the file may move.
    _refuse(outside(changed, may_change))
    # A file that is gone has no digest now, and is not needed.
    content = outside(content, changed)
    if unrecorded := content.keys() - before:
        warnings.warn(
            f"the code or files of {', '.join(sorted(unrecorded))} cannot be compared, since the checkpoint has no "
            "digest of them: going on as if they were the same",
            stacklevel=2,
        )
    edited = {
        name: now for name, now in content.items() if now != UNKNOWN and before.get(name, now) not in (now, UNKNOWN)
    }
    refused = outside(edited, may_change)
    require(
        accepts_new_code or not refused,
        f"the code or files of {', '.join(refused)} differ from the checkpoint's: restore them, or go on with "
        "--accept_changed_code true (model.accept_changed_code = True), which the results then record",
    )
    _check_data(saved, settings, fingerprint)
    return [*changed, *edited]


def check_fork(saved: RunState, learner: Learner) -> None:
    """Refuses a strategy that could not do what it claims from the parent's weights and memory."""
    strategy, name = learner.strategy, type(learner.strategy).__name__
    require(
        strategy.learns_in_turn or strategy.from_scratch,
        f"{name} trains once from the initial weights, so it cannot go on from another run's: start a new run",
    )
    require(
        all(plan.trains for plan in learner.plans),
        f"the parent run put training off, and {name} would take its tasks for learned: start a new run",
    )
    require(
        saved.buffer in (None, describe(learner.memory.buffer)),
        f"{name} needs another memory than the one that the parent run kept: start a new run",
    )


def outside(by_setting: dict[str, Any], settings: Iterable[str]) -> dict[str, Any]:
    """Without these settings, and all that lies below them."""
    return {name: value for name, value in by_setting.items() if not name.startswith(tuple(settings))}


def _check_data(saved: RunState, settings: dict[str, Any], fingerprint: str) -> None:
    before, now = saved.arguments("data").get("source"), settings["data"]["init_args"].get("source")
    cause = f"data.source was {before!r} and is now {now!r}" if before != now else "its content has changed"
    require(saved.fingerprint in (None, fingerprint), f"the data differs from the checkpoint's: {cause}")


def _changed_settings(saved: RunState, settings: dict[str, Any]) -> Changes:
    before = {part: saved.settings[part] for part in settings}
    changed = differences(*map(migrations.without_added_defaults, (before, settings)))
    changed = {name: pair for name, pair in changed.items() if migrations.INCOMPARABLE not in str(pair[0])}
    return outside(changed, ["data.source", "data.run"])  # The fingerprint vouches for the data, so it may move.


def _refuse(changed: Changes) -> None:
    texts = [f"{name} was {old!r} and is now {new!r}" for name, (old, new) in changed.items()]
    require(not texts, f"the settings differ from the checkpoint's: {'; '.join(texts)}")
