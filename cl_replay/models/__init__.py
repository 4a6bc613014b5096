"""Backbones, which turn samples into features, and heads, which turn features into logits."""

from cl_replay.models.backbones import MLP, Backbone, Imported, ResNet7, ResNet18, ResNet32
from cl_replay.models.heads import Cosine, Linear, OutputLayer
from cl_replay.models.pretrained import Pretrained
from cl_replay.models.text import TextEncoder

__all__ = [
    "MLP",
    "Backbone",
    "Cosine",
    "Imported",
    "Linear",
    "OutputLayer",
    "Pretrained",
    "ResNet7",
    "ResNet18",
    "ResNet32",
    "TextEncoder",
]
