"""Fitting a stock Lightning Trainer to a stream of tasks."""
