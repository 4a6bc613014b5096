"""From "Balanced Softmax Cross-Entropy for Incremental Learning with and without Memory"."""

from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from cl_replay.errors import require
from cl_replay.replay.objectives.base import Objective, labels_of, require_new_classes
from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import Outputs, Tensors, View


class BalancedSoftmax(Objective):
    """Cross-entropy that corrects for old classes having fewer samples than new ones.

    During training, it adds to each logit the logarithm of that class's count in the new task and the memory. In a
    review, and during the first task, it is plain cross-entropy. It needs the class scenario and `mixing="union"`.
    """

    needs_replay = has_cross_entropy = True

    def before_task(self, view: View) -> Tensors:
        if view.learned:
            labels = labels_of(view)
            view.state["counts"] = labels.cpu().bincount().to(labels.device)
        return {}

    def loss(self, batch: Outputs) -> Tensor:
        if batch.task == 0 or batch.step.is_review:
            return cross_entropy(batch.logits, batch.y)
        counts = batch.step.state["counts"]
        counts = pad(counts, (0, batch.logits.shape[1] - len(counts)))
        return cross_entropy(batch.logits + counts.log(), batch.y)

    def check(self, scenario: str) -> None:
        require_new_classes(self, scenario)

    def check_with(self, others: Combination) -> None:
        require(
            others.learning.mixing == "union" and others.retrieval is None,
            "BalancedSoftmax counts every sample once an epoch: "
            "set model.learning.mixing to union, and use no retrieval and no online buffer",
        )
