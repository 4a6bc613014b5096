"""Replay around Hugging Face's `Trainer` and its subclasses."""

from cl_replay.integrations.huggingface.tasks import train_tasks

__all__ = ["train_tasks"]
