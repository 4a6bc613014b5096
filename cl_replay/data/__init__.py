"""Lightning data modules that turn a data set into a sequence of tasks."""

from cl_replay.data.image_regression import ImageRegression
from cl_replay.data.regression_file import RegressionFile
from cl_replay.data.regression_stream import RegressionStream
from cl_replay.data.task_stream import TaskStream

__all__ = ["ImageRegression", "RegressionFile", "RegressionStream", "TaskStream"]
