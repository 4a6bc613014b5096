"""Starting an extension from Python."""

import os
from typing import Any

from cl_replay.extension.stream import ExtendedStream, inherited_settings, read_finished
from cl_replay.settings.description import rebuild
from cl_replay.training.classifier import Classifier


def extend(
    run: str | os.PathLike, source: Any = None, model: dict[str, Any] | None = None, **data: Any
) -> tuple[Classifier, ExtendedStream]:
    """Prepares to train a finished run's model on new data, as `cl-replay fit --extend` does.

    The new run inherits the finished run's settings, weights and buffer. The finished run is left unchanged.

    Args:
        run: The folder of the finished run.
        source: The new data, in any form that `TaskStream` accepts. It may be left out if you only remove samples.
        model: Arguments of the module that replace the stored ones, such as `{"replay": Sequential()}`.
        **data: Further settings of `TaskStream` for the new data, such as `num_tasks`.

    Returns:
        The module and the stream to pass to `Trainer.fit`.

    Example:
        ```python
        from lightning import Trainer

        from cl_replay.data import TaskStream
        from cl_replay.models import MLP
        from cl_replay.replay import Recipe
        from cl_replay.training import Classifier, RunFolder, extend

        model = Classifier(backbone=MLP(), learning=Recipe(epochs=2), seed=0)
        stream = TaskStream("digits", scenario="class", class_order=[0, 1, 2, 3], num_tasks=2)
        Trainer(max_epochs=-1, devices=1, callbacks=[RunFolder("runs/parent")]).fit(model, datamodule=stream)

        model, stream = extend("runs/parent", "digits", class_order=[4, 5])
        Trainer(max_epochs=-1, devices=1, callbacks=[RunFolder("runs/child")]).fit(model, datamodule=stream)
        ```
    """
    folder, parent = read_finished(run)
    arguments = parent.arguments("model") | (model or {})
    module = rebuild(parent.settings["model"] | {"init_args": arguments}, "model")
    return module, ExtendedStream(str(folder), source, **inherited_settings(parent) | data)
