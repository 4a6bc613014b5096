"""How alike two tasks are, and the probes that measure a network for that."""

from cl_replay.replay.similarity.measures import (
    Confidence,
    FeatureDistance,
    GivenDissimilar,
    GradientCosine,
    GroundTruth,
    Probe,
    Similarity,
    TextureDistance,
    TrueGap,
)

__all__ = [
    "Confidence",
    "FeatureDistance",
    "GivenDissimilar",
    "GradientCosine",
    "GroundTruth",
    "Probe",
    "Similarity",
    "TextureDistance",
    "TrueGap",
]
