"""What to replay and how, free of any training framework."""

from cl_replay.replay.access import Batch, Outputs, Step, View
from cl_replay.replay.buffers import (
    Buffer,
    ClassBalanced,
    Everything,
    FixedCapacity,
    Herding,
    Offer,
    PerClass,
    Reservoir,
    TaskBalanced,
)
from cl_replay.replay.objectives import (
    ERACE,
    CrossEntropy,
    DERPlusPlus,
    Distillation,
    FeatureDistillation,
    LiveDistillation,
    Objective,
    OwnLoss,
    Penalty,
)
from cl_replay.replay.orders import LeastSimilarFirst, NewestFirst, OldestFirst, RandomOrder, ReviewOrder
from cl_replay.replay.part import Combination
from cl_replay.replay.readouts import Head, NearestMean, Readout
from cl_replay.replay.recipe import Recipe, ReviewRecipe
from cl_replay.replay.similarity import (
    FeatureDistance,
    GivenDissimilar,
    GradientCosine,
    Probe,
    Similarity,
    TextureDistance,
    TrueGap,
)
from cl_replay.replay.updates import AGEM, Update, WeightAverage

__all__ = [
    "AGEM",
    "ERACE",
    "Batch",
    "Buffer",
    "ClassBalanced",
    "Combination",
    "CrossEntropy",
    "DERPlusPlus",
    "Distillation",
    "Everything",
    "FeatureDistance",
    "FeatureDistillation",
    "FixedCapacity",
    "GivenDissimilar",
    "GradientCosine",
    "Head",
    "Herding",
    "LeastSimilarFirst",
    "LiveDistillation",
    "NearestMean",
    "NewestFirst",
    "Objective",
    "Offer",
    "OldestFirst",
    "Outputs",
    "OwnLoss",
    "Penalty",
    "PerClass",
    "Probe",
    "RandomOrder",
    "Readout",
    "Recipe",
    "Reservoir",
    "ReviewOrder",
    "ReviewRecipe",
    "Similarity",
    "Step",
    "TaskBalanced",
    "TextureDistance",
    "TrueGap",
    "Update",
    "View",
    "WeightAverage",
]
