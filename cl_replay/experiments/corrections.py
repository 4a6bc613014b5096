"""The built-in parts whose numbers a release has corrected, so that older runs of them must be repeated."""

from collections.abc import Callable
from typing import Any

from cl_replay.experiments.naming import Flat, flatten_parts


def _uses(flat: Flat, name: str, *settings: str) -> bool:
    return any(name in str(flat.get(setting)).split(" + ") for setting in settings)


def _takes_plain_steps(flat: Flat) -> bool:
    """Whether a run used plain SGD at one rate, and surely no dropout."""
    extras = ("momentum", "weight_decay", "backbone_lr", "optimizer_args")
    settings = (*(f"model.learning.{x}" for x in extras), "model.backbone.dropout", "trainer.gradient_clip_val")
    return (
        str(flat.get("model.learning.optimizer")).upper() == "SGD"
        and flat.get("model.backbone") in ("MLP", "ResNet18")
        and not any(x not in (None, 0, {}, "{}") for name, x in flat.items() if name.startswith(settings))
    )


def _opens_all(flat: Flat) -> bool:
    return flat.get("model.outputs") == "all" or bool(flat.get("data.blurry") or flat.get("data.benchmark"))


# The `revision` in results.json that brought a correction, what was corrected, and whether a run used that.
CORRECTIONS: tuple[tuple[int, str, Callable[[Flat], bool]], ...] = (
    (1, "ERACE", lambda flat: _uses(flat, "ERACE", "model.objective") and _opens_all(flat)),
    (1, "MIR", lambda flat: _uses(flat, "MIR", "model.retrieval") and not _takes_plain_steps(flat)),
    (1, "Pretrained", lambda flat: _uses(flat, "Pretrained", "model.backbone", "data.backbone")),
    (
        1,
        "updates under 16-mixed",
        lambda flat: bool(flat.get("model.update")) and _uses(flat, "16-mixed", "trainer.precision"),
    ),
)


def corrected_since(results: dict[str, Any]) -> list[str]:
    flat = flatten_parts(results["settings"])
    return [what for revision, what, used in CORRECTIONS if results.get("revision", 0) < revision and used(flat)]
