"""Backbones, and the network that puts heads on one."""

from cl_replay.models.backbones import MLP, Backbone, Imported, ResNet18

__all__ = ["MLP", "Backbone", "Imported", "ResNet18"]
