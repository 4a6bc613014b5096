"""Measuring a network for a similarity score or a buffer, without changing it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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
    """Puts the model in evaluation mode, and afterwards gives each layer its own mode back."""
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode


def run_with(model: nn.Module, weights: dict[str, Tensor], *inputs: Any, **named: Any) -> Any:
    """Calls the model with `weights` in place of its own weights of the same names."""
    present = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    stand_ins = {present[name]: value for name, value in weights.items()}
    # torch's own tying would leave the stand-ins in a layer that the model holds twice.
    places = {
        name: stand_ins[value]
        for path, layer in model.named_modules()
        for members in (layer.named_parameters, layer.named_buffers)
        for name, value in members(path, recurse=False, remove_duplicate=False)
        if value in stand_ins
    }
    return functional_call(model, places, inputs, named, tie_weights=False)


@contextmanager
def using_weights(model: nn.Module, wanted: dict[str, Tensor]) -> Iterator[None]:
    """Temporarily replaces these entries of the model's `state_dict`."""
    weights = model.state_dict() if wanted else {}
    require(wanted.keys() <= weights.keys(), f"the network has no weights {sorted(wanted.keys() - weights.keys())}")
    trained = {name: weights[name].clone() for name in wanted}
    try:
        for name, value in wanted.items():
            weights[name].copy_(value)
        yield
    finally:
        for name, value in trained.items():
            weights[name].copy_(value)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Turns dropout off and gradients on, but leaves the BatchNorm layers in the mode that they were in."""
    norms = [layer for layer in model.modules() if isinstance(layer, _BatchNorm) and layer.training]
    with backward_in_evaluation(model):
        for layer in norms:
            layer.training = True
        yield


@contextmanager
def backward_in_evaluation(model: nn.Module) -> Iterator[None]:
    """Turns on evaluation mode and gradients. cuDNN refuses that for recurrent layers, so it is off for those."""
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = before and not any(isinstance(layer, nn.RNNBase) for layer in model.modules())
    try:
        with evaluating(model), torch.enable_grad():
            yield
    finally:
        torch.backends.cudnn.enabled = before


@contextmanager
def _looking(model: nn.Module, kind: Any = (), hook: Any = None) -> Iterator[None]:
    """Turns on evaluation mode, turns off gradients, and adds the forward `hook` to each layer of this `kind`."""
    with ExitStack() as hooks, evaluating(model), torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, kind):
                hooks.enter_context(layer.register_forward_hook(hook))
        yield


@dataclass
class NetworkProbe(Probe):
    """Runs a model in evaluation mode, so its statistics and `.grad` fields stay as they are."""

    model: nn.Module
    shared: list[nn.Parameter]
    batches: Callable[..., Iterable[Any]]
    summed_loss: Callable[[Any], Tensor]
    embed: Callable[[Any], Tensor]

    def gradient(self, task: int) -> Tensor:
        trained = [parameter for parameter in self.shared if parameter.requires_grad]
        require(trained, "a frozen backbone has no gradient: use the similarity FeatureDistance")
        total = trained[0].new_zeros(sum(parameter.numel() for parameter in trained))
        with backward_in_evaluation(self.model):
            for batch in self.batches(task):
                parts = torch.autograd.grad(self.summed_loss(batch), trained, materialize_grads=True)
                total += torch.cat([part.flatten() for part in parts])
        return total.cpu()

    def features(self, task: int) -> Tensor:
        with _looking(self.model):
            return torch.cat([self.embed(batch).flatten(1).cpu() for batch in self.batches(task)])

    def textures(self, task: int) -> Tensor:
        require(self.has_textures(task), "TextureDistance needs a convolutional network: choose another similarity")
        return torch.cat([self._first_maps(batch)[0].std(2, correction=0).cpu() for batch in self.batches(task)])

    def has_textures(self, task: int) -> bool:
        return any(maps.shape[2] > 1 for maps in self._first_maps(next(iter(self.batches(task)))))

    def _first_maps(self, batch: Any) -> list[Tensor]:
        """Returns a list with the first convolution's output as (samples, filters, positions), or an empty list."""
        maps: list[Tensor] = []

        def keep(layer: nn.Module, inputs: Any, output: Tensor) -> None:
            if not maps:
                maps.append(output.flatten(2).clone())  # An in-place activation may follow.

        with _looking(self.model, nn.Conv1d | nn.Conv2d | nn.Conv3d, keep):
            self.embed(batch)
        return maps


def sized_batches(data: Any, size: int, collate: Callable[[list[Any]], Any] | None) -> Iterator[tuple[Any, int]]:
    # With its own generator, a loader leaves the global one alone.
    loader = DataLoader(data, size, collate_fn=collate, generator=torch.Generator())
    return ((batch, min(size, len(data) - size * index)) for index, batch in enumerate(loader))


class LastLayerProbe(NetworkProbe):
    """Measures a user's own model. It takes the last linear layer that a task's loss runs through as the head.

    `batches(task, size)` yields each batch together with its size, and `loss(batch)` is the mean loss of a batch.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Callable[[int, int], Iterable[tuple[Any, int]]],
        loss: Callable[[Any], Tensor],
        tasks: list[int],
        batch_size: int,
    ) -> None:
        super().__init__(
            model,
            [],
            lambda task, size=batch_size: batches(task, size),
            lambda sized: loss(sized[0]) * sized[1],
            lambda sized: self._last_layer(sized)[1],
        )
        self.tasks = tasks

    def losses(self, task: int) -> Tensor:
        # One sample at a time, since all we have is a batch's mean.
        with _looking(self.model):
            return torch.stack(list(map(self.summed_loss, self.batches(task, 1)))).cpu()

    def gradient(self, task: int) -> Tensor:
        if not self.shared:
            heads = [self._last_layer(next(iter(self.batches(each))))[0] for each in self.tasks]
            in_heads = set(nn.ModuleList(heads).parameters())
            below = [each for each in self.model.parameters() if each not in in_heads]
            self.shared = below or list(heads[0].parameters())  # A model that is one linear layer shares just that.
        return super().gradient(task)

    def _last_layer(self, sized: tuple[Any, int]) -> tuple[nn.Module, Tensor]:
        calls: list[tuple[nn.Module, Tensor]] = []
        with _looking(self.model, nn.Linear, lambda layer, inputs, output: calls.append((layer, inputs[0]))):
            self.summed_loss(sized)
        require(calls, "measuring features or gradients needs a model whose head is an nn.Linear")
        return calls[-1]
