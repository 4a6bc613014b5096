"""The prototypes of "Revisiting Class-Incremental Learning with Pre-Trained Models"."""

from torch import Tensor
from torch.nn.functional import normalize

from cl_replay.replay.parts.access import Tensors, View
from cl_replay.replay.readouts.nearest_mean import cosines
from cl_replay.replay.readouts.sums import FromSums, add, new_samples


class ClassMeans(FromSums):
    """Predicts the class whose mean feature, over all of its training samples, has the highest cosine to the
    sample.

    It keeps running sums, so it needs no buffer, but it needs a frozen backbone.
    """

    def before_task(self, view: View) -> Tensors:
        for features, members in new_samples(view):
            add(view.state, "sums", features.T @ members)
        return {}

    def fit(self, view: View) -> Tensors:
        return {"means": normalize(view.state["sums"].T).float()}

    def scores(self, features: Tensor, logits: Tensor, fitted: Tensors) -> Tensor:
        return cosines(features, fitted["means"])
