"""Which kept samples join a training step."""

from cl_replay.replay.retrieval.base import Retrieval, Uniform
from cl_replay.replay.retrieval.mir import MIR

__all__ = ["MIR", "Retrieval", "Uniform"]
