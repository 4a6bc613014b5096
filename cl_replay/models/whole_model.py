"""A user's model that has its own output layer."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from cl_replay.errors import require
from cl_replay.models.network import Network
from cl_replay.replay.similarity.probe import evaluating


class WholeModel(Network):
    """Its features are the input of the last linear layer to run. Without one, they have no columns."""

    may_have_spare_outputs = False

    def __init__(self, model: nn.Module, *args: Any, **options: Any) -> None:
        super().__init__(model, *args, add_heads=False, **options)  # type: ignore[misc]
        calls: list[tuple[str, int]] = []
        with ExitStack() as hooks, evaluating(model), torch.no_grad():
            for name, layer in model.named_modules():
                if isinstance(layer, nn.Linear):
                    hook = layer.register_forward_pre_hook(lambda _, x, name=name: calls.append((name, len(x[0]))))
                    hooks.enter_context(hook)
            self._run_backbone(self.example())
            self.has_features = bool(calls) and calls[-1][1] == 2  # It must have a row for each sample.
            self._last_layer = calls[-1][0] if self.has_features else None
            self.num_features = self.features(self.example()).shape[1]

    def answer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self._last_layer is None:
            logits = self._run_backbone(x)
            return logits[:, :0], logits
        inputs: list[Tensor] = []
        layer = self.backbone.get_submodule(self._last_layer)
        with layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
            logits = self._run_backbone(x)
        return inputs[-1].flatten(1), logits

    def _count_outputs(self, outputs: Sequence[Sequence[int]], features: int) -> int:
        needed = max(map(max, outputs)) + 1
        fits = features >= needed if self.may_have_spare_outputs else features == needed
        require(fits, f"the model has {features} outputs, but this stream needs {needed}")
        return features


class LabelledModel(WholeModel):
    """A model whose output `c` is the class `c`, as in Avalanche. It may have outputs that no task uses."""

    may_have_spare_outputs = True
    opens_all = True  # Whoever uses the model gets all of its outputs, so all must be trained.
