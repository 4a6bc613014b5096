"""A user's model that has its own output layer."""

from typing import Any

from torch import Tensor, nn

from cl_replay.errors import require
from cl_replay.models.network import Network, Tasks


class WholeModel(Network):
    """Wraps a user's model that gives logits itself.

    Its features are the input of the last linear layer that runs. If there is none, the features have no columns.
    """

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        calls = self.trace(nn.Linear)
        self.has_features = bool(calls) and len(calls[-1][1]) == 2  # They must have a row for each sample.
        self.num_features = 0
        if self.has_features:
            layer, features = calls[-1]
            self._last_layer, self.num_features = self._name_of(layer), features[0].numel()

    def answer(self, x: Tensor, tasks: Tasks = None) -> tuple[Tensor, Tensor]:
        if not self.has_features:
            logits = self.run_backbone(x, tasks)
            return logits[:, :0], logits
        inputs: list[Tensor] = []
        layer = self.get_submodule(self._last_layer)
        with layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
            logits = self.run_backbone(x, tasks)
        return inputs[-1].flatten(1), logits

    def _count_outputs(self, needed: int) -> int:
        count = self.num_features  # So far, this is the width of what the model returns.
        require(
            count >= needed if self.opens_all else count == needed,
            f"the model has {count} outputs, but this stream needs {needed}",
        )
        return count


class LabelledModel(WholeModel):
    """A model whose output `c` is the class `c`, as in Avalanche. It may have outputs that no task uses."""

    opens_all = True  # Whoever uses the model gets all of its outputs, so all must be trained.
