"""Buffers decide which samples of old tasks are kept. They hold no state: `Memory` holds what they chose."""

from cl_replay.replay.buffers.base import Buffer, FixedCapacity, Offer, OnlineBuffer, even_shares
from cl_replay.replay.buffers.class_balanced import ClassBalanced
from cl_replay.replay.buffers.herding import Herding
from cl_replay.replay.buffers.memory import Memory
from cl_replay.replay.buffers.online import OnlineClassBalanced, OnlineReservoir
from cl_replay.replay.buffers.slots import Slots
from cl_replay.replay.buffers.uniform import Everything, PerClass, Reservoir, TaskBalanced

__all__ = [
    "Buffer",
    "ClassBalanced",
    "Everything",
    "FixedCapacity",
    "Herding",
    "Memory",
    "Offer",
    "OnlineBuffer",
    "OnlineClassBalanced",
    "OnlineReservoir",
    "PerClass",
    "Reservoir",
    "Slots",
    "TaskBalanced",
    "even_shares",
]
