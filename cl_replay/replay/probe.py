"""Measuring a network for a similarity score or a buffer, without changing it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader

from cl_replay.errors import require
from cl_replay.replay.similarity import Probe


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode; afterwards each layer has its own mode back."""
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode


def run_with(model: nn.Module, weights: dict[str, Tensor], *inputs: Any) -> Any:
    """The model's answer, with `weights` in place of its own of the same names."""
    own = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    stand_ins = {own[name]: value for name, value in weights.items()}
    # torch's own tying would leave the stand-ins in a layer that the model holds twice.
    places = {
        name: stand_ins[value]
        for path, layer in model.named_modules()
        for members in (layer.named_parameters, layer.named_buffers)
        for name, value in members(path, recurse=False, remove_duplicate=False)
        if value in stand_ins
    }
    return functional_call(model, places, inputs, tie_weights=False)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for all but BatchNorm, which goes on using the batch's statistics if it did."""
    norms = [layer for layer in model.modules() if isinstance(layer, _BatchNorm) and layer.training]
    with evaluating(model), _backward_in_evaluation(model):
        for layer in norms:
            layer.training = True
        yield


@contextmanager
def _backward_in_evaluation(model: nn.Module) -> Iterator[None]:
    """cuDNN refuses a recurrent layer's backward pass outside training, and torch's own kernels do not."""
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = before and not any(isinstance(layer, nn.RNNBase) for layer in model.modules())
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


@dataclass
class NetworkProbe(Probe):
    """Runs a model in evaluation mode, so its statistics and `.grad` fields stay as they are."""

    model: nn.Module
    shared: list[nn.Parameter]
    batches: Callable[[int], Iterable[Any]]
    summed_loss: Callable[[Any], Tensor]
    embed: Callable[[Any], Tensor]

    def gradient(self, task: int) -> Tensor:
        trained = [parameter for parameter in self.shared if parameter.requires_grad]
        require(trained, "a frozen backbone has no gradient: use the similarity FeatureDistance")
        total = trained[0].new_zeros(sum(parameter.numel() for parameter in trained))
        with evaluating(self.model), torch.enable_grad(), _backward_in_evaluation(self.model):
            for batch in self.batches(task):
                parts = torch.autograd.grad(self.summed_loss(batch), trained, materialize_grads=True)
                total += torch.cat([part.flatten() for part in parts])
        return total.cpu()

    def features(self, task: int) -> Tensor:
        with evaluating(self.model), torch.no_grad():
            return torch.cat([self.embed(batch).flatten(1).cpu() for batch in self.batches(task)])

    def textures(self, task: int) -> Tensor:
        require(self.has_textures(task), "TextureDistance needs a convolutional network: choose another similarity")
        return torch.cat([self._first_maps(batch)[0].std(2, correction=0).cpu() for batch in self.batches(task)])

    def has_textures(self, task: int) -> bool:
        return any(maps.shape[2] > 1 for maps in self._first_maps(next(iter(self.batches(task)))))

    def _first_maps(self, batch: Any) -> list[Tensor]:
        """What the first convolution to run puts out, as samples x filters x positions, if there is one."""
        maps: list[Tensor] = []

        def keep(layer: nn.Module, inputs: Any, output: Tensor) -> None:
            if not maps:
                maps.append(output.flatten(2).clone())  # An in-place activation may follow.

        with ExitStack() as hooks, evaluating(self.model), torch.no_grad():
            for layer in self.model.modules():
                if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
                    hooks.enter_context(layer.register_forward_hook(keep))
            self.embed(batch)
        return maps


def sized_batches(data: Any, size: int, collate: Callable[[list[Any]], Any] | None) -> Iterator[tuple[Any, int]]:
    # With its own generator, a loader leaves the global one alone.
    loader = DataLoader(data, size, collate_fn=collate, generator=torch.Generator())
    return ((batch, min(size, len(data) - size * index)) for index, batch in enumerate(loader))


class LastLayerProbe(Probe):
    """Measures a model that we did not build. A task's head is the last linear layer that its loss runs through.

    `batches(task, size)` gives each batch with its size, and `loss` is the mean over one.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Callable[[int, int], Iterable[tuple[Any, int]]],
        loss: Callable[[Any], Tensor],
        tasks: list[int],
        batch_size: int,
    ) -> None:
        super().__init__()
        self.model, self.loss, self.tasks = model, loss, tasks
        self.batches = lambda task, size=batch_size: batches(task, size)

    def losses(self, task: int) -> Tensor:
        # One sample at a time, since all we have is a batch's mean.
        with evaluating(self.model), torch.no_grad():
            return torch.stack([self.loss(batch) for batch, _ in self.batches(task, 1)]).cpu()

    def gradient(self, task: int) -> Tensor:
        return self._network.gradient(task)

    def features(self, task: int) -> Tensor:
        return self._network.features(task)

    def textures(self, task: int) -> Tensor:
        return self._network.textures(task)

    def has_textures(self, task: int) -> bool:
        return self._network.has_textures(task)

    @cached_property
    def _network(self) -> NetworkProbe:
        with evaluating(self.model), torch.no_grad():
            heads = [self._last_layer(next(iter(self.batches(task)))[0])[0] for task in self.tasks]
        own = {parameter for head in heads for parameter in head.parameters()}
        return NetworkProbe(
            self.model,
            # A model that is one linear layer shares just that.
            [parameter for parameter in self.model.parameters() if parameter not in own]
            or list(heads[0].parameters()),
            self.batches,
            lambda sized: self.loss(sized[0]) * sized[1],
            lambda sized: self._last_layer(sized[0])[1],
        )

    def _last_layer(self, batch: Any) -> tuple[nn.Module, Tensor]:
        calls: list[tuple[nn.Module, Tensor]] = []
        with ExitStack() as hooks:
            for layer in self.model.modules():
                if isinstance(layer, nn.Linear):
                    hook = layer.register_forward_pre_hook(lambda layer, x: calls.append((layer, x[0])))
                    hooks.enter_context(hook)
            self.loss(batch)
        require(calls, "measuring features or gradients needs a model whose head is an nn.Linear")
        return calls[-1]
