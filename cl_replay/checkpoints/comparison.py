"""Checks whether a run's settings, code and data match a checkpoint's, before it resumes or is tested."""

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
    """Refuses a backbone whose layers have other names than in the checkpoint.

    An extension would otherwise leave a renamed layer with its random initial weights.
    """
    old, new = ({name for name in names if name.startswith("network.backbone.")} for names in (saved, built))
    if old - new and new - old:
        raise UsageError(
            f"the backbone has {min(new - old)} where the checkpoint has other layers, such as {min(old - new)}: "
            "it was written with another version of the backbone's library or code, which it needs"
        )


def check_for_inference(saved: RunState, settings: dict[str, Any], fingerprint: str | None = None) -> None:
    """Refuses settings that would change the checkpoint's predictions.

    `settings` may hold only the model's or only the data's. To check the data itself, also pass its `fingerprint`.
    """
    changed = _changed_settings(saved, settings)
    changed.pop(WEIGHTS_FILE, None)  # The checkpoint's weights replace them.
    _refuse({name: pair for name, pair in changed.items() if name.startswith(NEEDED_TO_PREDICT)})
    if fingerprint:
        _check_data(saved, settings, fingerprint)


def check_for_training(
    saved: RunState, settings: dict[str, Any], fingerprint: str, content: dict[str, str], accepts_new_code: bool
) -> list[str]:
    """Refuses to resume or fork if something has changed that must not, and returns the names of allowed changes.

    A fork may change some settings, and code may change if `accepts_new_code` is set.
    """
    changed, may_change = _changed_settings(saved, settings), FORKS_MAY_CHANGE if saved.is_fork_point else ()
    before = saved.content
    if WEIGHTS_FILE in before and WEIGHTS_FILE in content:
        changed.pop(WEIGHTS_FILE, None)  # Its digest is compared below, so the file may move.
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
    """Refuses a new strategy that cannot work from the parent's weights and buffer."""
    strategy, name = learner.strategy, type(learner.strategy).__name__
    require(
        strategy.learns_in_turn or strategy.from_scratch,
        f"{name} trains once from the initial weights, so it cannot go on from another run's: start a new run",
    )
    require(
        all(plan.trains for plan in learner.plans),
        f"the parent run has not trained its tasks yet, and {name} would skip them: start a new run",
    )
    require(
        saved.buffer in (None, describe(learner.memory.buffer)),
        f"{name} needs samples that the parent run's memory did not keep: start a new run",
    )


def outside(by_setting: dict[str, Any], settings: Iterable[str]) -> dict[str, Any]:
    """Returns `by_setting` without these settings and any that are nested in them."""
    return {name: value for name, value in by_setting.items() if not name.startswith(tuple(settings))}


def _check_data(saved: RunState, settings: dict[str, Any], fingerprint: str) -> None:
    before, now = saved.arguments("data").get("source"), settings["data"]["init_args"].get("source")
    cause = f"data.source was {before!r} and is now {now!r}" if before != now else "its content has changed"
    require(saved.fingerprint in (None, fingerprint), f"the data differs from the checkpoint's: {cause}")


def _changed_settings(saved: RunState, settings: dict[str, Any]) -> Changes:
    before = {part: saved.settings[part] for part in settings}
    changed = differences(*map(migrations.without_added_defaults, (before, settings)))
    changed = {name: pair for name, pair in changed.items() if migrations.INCOMPARABLE not in str(pair[0])}
    return outside(changed, ["data.source", "data.run"])  # The data may move, since its content is compared.


def _refuse(changed: Changes) -> None:
    texts = [f"{name} was {old!r} and is now {new!r}" for name, (old, new) in changed.items()]
    require(not texts, f"the settings differ from the checkpoint's: {'; '.join(texts)}")
