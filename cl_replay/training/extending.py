"""Starting an extension from Python."""

import os
from typing import Any

from cl_replay.extension.stream import ExtendedStream, inherited_settings, read_finished
from cl_replay.settings.description import rebuild
from cl_replay.training.classifier import Classifier


def extend(
    run: str | os.PathLike, source: Any = None, model: dict[str, Any] | None = None, **data: Any
) -> tuple[Classifier, ExtendedStream]:
    """The module and the stream for `Trainer.fit`, with the finished run's settings.

    `data` are settings of `TaskStream` for the new source, and `model` replaces arguments of the module.
    """
    folder, parent = read_finished(run)
    arguments = parent.arguments("model") | (model or {})
    module = rebuild(parent.settings["model"] | {"init_args": arguments}, "model")
    return module, ExtendedStream(str(folder), source, **inherited_settings(parent) | data)
