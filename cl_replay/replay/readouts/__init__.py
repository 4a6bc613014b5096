"""How features become a prediction."""

from cl_replay.replay.readouts.base import Head, Readout
from cl_replay.replay.readouts.class_means import ClassMeans
from cl_replay.replay.readouts.nearest_mean import NearestMean
from cl_replay.replay.readouts.ridge import Ridge

__all__ = ["ClassMeans", "Head", "NearestMean", "Readout", "Ridge"]
