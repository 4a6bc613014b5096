"""How features become a prediction."""

from cl_replay.replay.readouts.base import Head, Readout
from cl_replay.replay.readouts.nearest_mean import NearestMean

__all__ = ["Head", "NearestMean", "Readout"]
