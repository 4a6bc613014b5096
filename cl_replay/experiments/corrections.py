"""The built-in parts whose numbers a release has corrected, so that older runs of them must be repeated."""

from collections.abc import Callable
from typing import Any

from cl_replay.experiments.naming import Flat, flatten


def _uses(flat: Flat, name: str, *settings: str) -> bool:
    return any(name in str(flat.get(setting)).split(" + ") for setting in settings)


def _may_drop_out(flat: Flat) -> bool:
    return bool(flat.get("model.backbone.dropout")) or flat.get("model.backbone") not in (None, "MLP", "ResNet18")


# The `revision` in results.json that brought a correction, what was corrected, and whether a run used that.
CORRECTIONS: tuple[tuple[int, str, Callable[[Flat], bool]], ...] = (
    (1, "ERACE", lambda flat: _uses(flat, "ERACE", "model.objective")),
    (1, "MIR with dropout", lambda flat: _uses(flat, "MIR", "model.retrieval") and _may_drop_out(flat)),
    (1, "Pretrained", lambda flat: _uses(flat, "Pretrained", "model.backbone", "data.backbone")),
    (
        1,
        "updates under 16-mixed",
        lambda flat: bool(flat.get("model.update")) and _uses(flat, "16-mixed", "trainer.precision"),
    ),
)


def corrected_since(results: dict[str, Any]) -> list[str]:
    flat = {key: x for name, part in results["settings"].items() for key, x in flatten(part, name).items()}
    return [what for revision, what, used in CORRECTIONS if results.get("revision", 0) < revision and used(flat)]
