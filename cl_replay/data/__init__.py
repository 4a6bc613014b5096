"""Streams of tasks."""

from cl_replay.data.regression_stream import RegressionStream
from cl_replay.data.task_stream import TaskStream

__all__ = ["RegressionStream", "TaskStream"]
