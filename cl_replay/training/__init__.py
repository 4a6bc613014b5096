"""The Lightning modules that train on a stream of tasks, and the callbacks that save and show their progress."""

from cl_replay.extension.stream import ExtendedStream
from cl_replay.training.callbacks.progress import StreamProgress
from cl_replay.training.callbacks.run_folder import RunFolder
from cl_replay.training.classifier import Classifier
from cl_replay.training.extending import extend
from cl_replay.training.own_model import OwnModel
from cl_replay.training.own_module import fit_tasks
from cl_replay.training.regressor import Regressor

__all__ = [
    "Classifier",
    "ExtendedStream",
    "OwnModel",
    "Regressor",
    "RunFolder",
    "StreamProgress",
    "extend",
    "fit_tasks",
]
