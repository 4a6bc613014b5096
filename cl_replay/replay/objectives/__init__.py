"""Objectives define the training loss."""

from cl_replay.replay.objectives.balanced_softmax import BalancedSoftmax
from cl_replay.replay.objectives.base import CrossEntropy, Objective, Penalty
from cl_replay.replay.objectives.bic import BiC
from cl_replay.replay.objectives.blended_distillation import BlendedDistillation
from cl_replay.replay.objectives.cls_er import CLSER
from cl_replay.replay.objectives.der import DERPlusPlus
from cl_replay.replay.objectives.distillation import Distillation
from cl_replay.replay.objectives.dynamic_expansion import DynamicExpansion
from cl_replay.replay.objectives.er_ace import ERACE
from cl_replay.replay.objectives.ewc import EWC
from cl_replay.replay.objectives.feature_distillation import FeatureDistillation
from cl_replay.replay.objectives.live_distillation import LiveDistillation
from cl_replay.replay.objectives.lucir import LUCIR
from cl_replay.replay.objectives.mixup import Mixup
from cl_replay.replay.objectives.own_loss import OwnLoss
from cl_replay.replay.objectives.si import SI
from cl_replay.replay.objectives.supervised_contrastive import SupervisedContrastive
from cl_replay.replay.objectives.wa import WA
from cl_replay.replay.parts.access import Outputs

__all__ = [
    "CLSER",
    "ERACE",
    "EWC",
    "LUCIR",
    "SI",
    "WA",
    "BalancedSoftmax",
    "BiC",
    "BlendedDistillation",
    "CrossEntropy",
    "DERPlusPlus",
    "Distillation",
    "DynamicExpansion",
    "FeatureDistillation",
    "LiveDistillation",
    "Mixup",
    "Objective",
    "Outputs",
    "OwnLoss",
    "Penalty",
    "SupervisedContrastive",
]
