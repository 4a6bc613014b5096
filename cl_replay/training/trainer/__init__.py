"""Adapts an ordinary Lightning `Trainer` to a stream of tasks."""
