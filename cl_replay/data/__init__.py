"""Streams of tasks."""

from cl_replay.data.task_stream import TaskStream

__all__ = ["TaskStream"]
