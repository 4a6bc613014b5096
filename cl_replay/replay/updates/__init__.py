"""What happens to the gradient or the weights."""

from cl_replay.replay.updates.agem import AGEM
from cl_replay.replay.updates.base import Update
from cl_replay.replay.updates.weight_average import WeightAverage

__all__ = ["AGEM", "Update", "WeightAverage"]
