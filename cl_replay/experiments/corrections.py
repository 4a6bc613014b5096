"""The built-in parts whose numbers a release has corrected, so that older runs of them may have to be repeated."""

from cl_replay.experiments.naming import flatten
from cl_replay.results.file import Results

# The `revision` in results.json that brought a correction, a setting, and the value of it that was affected.
CORRECTIONS = [
    (1, "model.objective", "ERACE"),
    (1, "model.retrieval", "MIR"),
    (1, "model.backbone", "Pretrained"),
    (1, "data.backbone", "Pretrained"),
    (1, "trainer.precision", "16-mixed"),
    *((2, "model.objective", name) for name in ("BlendedDistillation", "WA", "BiC")),
]


def corrected_since(results: Results) -> list[str]:
    """Returns the names of the parts that this run used and that have been corrected since it was trained."""
    settings = flatten(results["settings"])
    return [
        value
        for revision, name, value in CORRECTIONS
        if results.get("revision", 0) < revision and value in str(settings.get(name)).split(" + ")
    ]
