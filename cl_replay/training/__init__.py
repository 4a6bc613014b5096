"""Lightning modules that carry plans out, and the callbacks around them."""

from cl_replay.training.classification.export import export
from cl_replay.training.classifier import Classifier
from cl_replay.training.extension.start import extend
from cl_replay.training.extension.stream import ExtendedStream
from cl_replay.training.own_model import OwnModel
from cl_replay.training.own_module import fit_tasks
from cl_replay.training.progress import StreamProgress
from cl_replay.training.regressor import Regressor
from cl_replay.training.run_folder import RunFolder

__all__ = [
    "Classifier",
    "ExtendedStream",
    "OwnModel",
    "Regressor",
    "RunFolder",
    "StreamProgress",
    "export",
    "extend",
    "fit_tasks",
]
