"""A user's whole model and loss on a task stream."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cl_replay.data.layout import Layout
from cl_replay.errors import require
from cl_replay.models.network import Network
from cl_replay.models.whole_model import WholeModel
from cl_replay.replay.access import Batch
from cl_replay.replay.objectives import OwnLoss
from cl_replay.replay.probe import LastLayerProbe
from cl_replay.replay.similarity import Probe
from cl_replay.training.classifier import Classifier


class OwnModel(Classifier):
    """Trains your model in place, with no heads added. Of a LightningModule it uses `forward` alone.

    Args:
        model: From standardised samples to a logit for each class, in the stream's class order.
        loss: Of logits and labels. An `objective` among the settings is added to it, or replaces the default one
            if it has its own cross-entropy.
    """

    def __init__(
        self, model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy, **settings: Any
    ) -> None:
        given = settings.pop("objective", [])
        objectives = list(given) if isinstance(given, list | tuple) else [given]
        whole = [type(each).__name__ for each in objectives if getattr(each, "has_cross_entropy", False)]
        require(
            not whole or loss is cross_entropy,
            f"{', '.join(whole)} has its own cross-entropy, so loss= would add a second",
        )
        if not whole:
            objectives.insert(0, OwnLoss(loss))
        super().__init__(backbone=model, objective=objectives, freeze_backbone=False, **settings)
        self._model = lambda: model  # Not an attribute, or checkpoints would hold it twice.

    def build_network(self, layout: Layout) -> Network:
        shared_head = layout.scenario != "task"
        return WholeModel(self._model(), layout.shape, layout.outputs, shared_head, layout.mean, layout.std)

    def probe(self) -> Probe:
        def batches(task: int, size: int) -> Iterator[tuple[Batch, int]]:
            return ((batch, len(batch.y)) for batch in self._pool([task], with_columns=False).in_order(size))

        def loss(batch: Batch) -> Tensor:
            return cross_entropy(self.network(batch.x, batch.task), batch.y)

        return LastLayerProbe(self.network, batches, loss, self.tasks_at_hand, self._batch_size)
