"""A backbone with heads."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch
from more_itertools import map_reduce
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cl_replay.errors import UsageError, require
from cl_replay.models.heads import OutputLayer
from cl_replay.replay.initial_weights import grown
from cl_replay.replay.similarity.probe import evaluating

Tasks = Tensor | int | None
"""Each row's task, or one for all rows."""
USUAL_DEVIATIONS = 5
"""With `compresses`, standardised values far beyond this grow only as their logarithm."""


class Network(nn.Module):
    """Normalises raw samples, then runs the backbone and all heads once for a batch of mixed tasks.

    The heads are groups of rows of one linear layer. So a step costs the same with 100 tasks as with 5, and
    no parameter is ever without a gradient. Outputs that a sample may not use are masked with `-inf`.
    """

    mean: Tensor
    std: Tensor
    owns: Tensor
    hidden: Tensor
    has_features = True
    opens_all = False
    """Whether a shared head uses all of its outputs from the start."""

    def __init__(
        self,
        backbone: nn.Module,
        shape: Sequence[int],
        outputs: list[list[int]],
        shared_head: bool,
        mean: Sequence[float],
        std: Sequence[float],
        head_of_task: Sequence[int] | None,
        takes_tokens: bool,
        compresses: bool = False,
        head: OutputLayer | None = None,
    ) -> None:
        """Builds the heads on the backbone.

        Args:
            backbone: The module from standardised samples to features.
            shape: The shape of one sample.
            outputs: The outputs of each task's classes.
            shared_head: Whether all tasks share one head.
            mean: Each channel's mean, in the units of the raw samples.
            std: Each channel's standard deviation.
            head_of_task: Each task's head, if some tasks share a head and others do not.
            takes_tokens: Whether the samples are tokens, which are not standardised.
            compresses: Whether to shrink standardised values that are very large.
            head: The kind of output layer. With None, the backbone must give the logits itself.
        """
        super().__init__()
        self.backbone = backbone.cpu()  # Where the rest is built. A trainer moves the whole to its device.
        self.shared_head, self.head_of_task, self.takes_tokens = shared_head, head_of_task, takes_tokens
        self.sample_shape, self.compresses = list(shape), compresses
        per_channel = (-1, *[1] * (len(shape) - 1))
        self.register_buffer("mean", torch.tensor(mean).view(per_channel))
        self.register_buffer("std", torch.tensor(std).view(per_channel))
        # Not buffers, which would be cast with the weights.
        self._exact = [torch.tensor(each, dtype=torch.float64).view(per_channel) for each in (mean, std)]
        self.num_features = self._count_features()
        self.num_outputs = self._count_outputs(needed=max(map(max, outputs)) + 1)
        owns = torch.zeros(len(outputs), self.num_outputs, dtype=torch.bool)
        for task, units in enumerate(outputs):
            owns[task, units] = True
        self.register_buffer("owns", owns, persistent=False)
        self.register_buffer("hidden", ~owns)
        self._head = head
        self.heads = head.build(self.num_features, self.num_outputs) if head else nn.Identity()
        self.parts = nn.ModuleDict()
        """The modules that a method's parts have built."""
        self.logit_layers: list[str] = []
        """The keys of the modules in `parts` that the logits pass through."""
        self.retired: list[int] = []
        """The outputs that no sample may use again."""
        self.frozen_layers: dict[str, list[str] | None] = {}
        """For each layer that was given to `freeze`, the names of the parameters that were trained until then.

        The value is None for a layer that is trained although it may lie inside a frozen one. Later entries
        overrule earlier ones.
        """

    def freeze(self, layer: nn.Module) -> None:
        """Freezes a layer: neither its weights nor its running statistics change until `unfreeze`.

        Args:
            layer: Any module of the network, such as `network.backbone`.
        """
        name = self._name_of(layer)
        trained = [each for each, parameter in layer.named_parameters() if parameter.requires_grad]
        self.frozen_layers[name] = (self.frozen_layers.pop(name, None) or []) + trained
        layer.requires_grad_(False).eval()

    def unfreeze(self, layer: nn.Module) -> None:
        """Trains a frozen layer again. Parameters that were fixed before `freeze` stay fixed.

        Args:
            layer: A layer that was given to `freeze`, or a layer inside one.
        """
        name, own = self._name_of(layer), set(layer.parameters())
        frozen = {outer: trained for outer, trained in self.frozen_layers.items() if trained is not None}
        around = [outer for outer in frozen if f"{name}.".startswith(f"{outer}.")]
        require(around, "unfreeze takes a layer that freeze was given, or one inside it")
        for outer in around:
            for parameter in own.intersection(map(self.get_submodule(outer).get_parameter, frozen[outer])):
                parameter.requires_grad_(True)
        self.frozen_layers.pop(name, None)
        if around != [name]:
            self.frozen_layers[name] = None

    def adopt(self, layers: set[nn.Module]) -> None:
        """Records for these new layers whether they are frozen, going by their parameters' `requires_grad`.

        A new layer is then trained or frozen as a whole, even if it lies inside a layer of the other kind.
        """
        present = dict(self.named_modules())
        self.frozen_layers = {name: x for name, x in self.frozen_layers.items() if name in present}
        done = tuple(f"{name}." for name in self.frozen_layers if present[name] in layers)
        for name, layer in present.items():
            if layer in layers and name not in self.frozen_layers and not name.startswith(done):
                is_trained = {each: parameter.requires_grad for each, parameter in layer.named_parameters()}
                if len(set(is_trained.values())) == 1:
                    self.frozen_layers[name] = None if any(is_trained.values()) else list(is_trained)
                    done += (f"{name}.",)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name, trained in self.frozen_layers.items():
            self.get_submodule(name).train(mode and trained is None)
        return self

    @contextmanager
    def recording(self, names: Sequence[str]) -> Iterator[dict[str, Tensor]]:
        """Yields a dict, which one forward pass fills with the outputs of these layers of the backbone."""
        found: dict[str, Tensor] = {}

        def keep(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
            require(isinstance(output, Tensor), f"the layer {name} gives a {type(output).__name__}, not one tensor")
            require(name not in found, f"the layer {name} runs more than once in a pass: name another")
            found[name] = output.clone()  # An in-place activation may follow.

        with ExitStack() as hooks:
            for name in names:
                hooks.enter_context(self.backbone.get_submodule(name).register_forward_hook(partial(keep, name)))
            yield found
        require(len(found) == len(names), f"the layers {sorted(set(names) - set(found))} never run: name others")

    def reveal(self, task: int) -> None:
        """Opens the outputs of all tasks up to `task` in every head that tasks share."""
        if self.shared_head:
            self.hidden[:] = False if self.opens_all else ~self.owns[: task + 1].any(0)
        elif self.head_of_task:
            for tasks in self._by_head(range(task + 1)):
                self.hidden[tasks] = ~self.owns[tasks].any(0)
        self.hidden[:, self.retired] = True

    def retire(self, outputs: list[int]) -> None:
        self.retired = outputs
        self.owns[:, outputs] = False

    def fit_heads(self) -> None:
        """Rebuilds the heads if the backbone's number of features has changed.

        Added features get the weight 0, so the logits stay the same.
        """
        if self._head is None or (width := self._count_features()) == self.num_features:
            return
        heads = self._head.build(width, self.num_outputs).to(self.mean.device, self.mean.dtype)
        if width > self.num_features:
            shapes = {name: value.shape for name, value in heads.state_dict().items()}
            heads.load_state_dict({name: grown(x, shapes[name]) for name, x in self.heads.state_dict().items()})
        self.heads, self.num_features = heads, width

    @property
    def takes_task(self) -> bool:
        """Whether the backbone's `forward` takes each row's task as a second argument."""
        return getattr(self.backbone, "takes_task", False)

    def normalize(self, x: Tensor) -> Tensor:
        """Standardises a batch of raw samples `x`, as the backbone takes them."""
        if self.takes_tokens:
            return x.long()
        if x.dtype == torch.float64:  # Such as Unix times, which float32 cannot tell apart until they are centred.
            mean, std = (each.to(x.device) for each in self._exact)
            z = ((x - mean) / std).to(self.mean.dtype).contiguous()
        else:
            # Contiguous, since a user's backbone may call `view`.
            z = (x.to(self.mean.dtype).contiguous() - self.mean).div_(self.std)
        return (z / USUAL_DEVIATIONS).asinh() * USUAL_DEVIATIONS if self.compresses else z

    def features(self, x: Tensor, tasks: Tasks = None) -> Tensor:
        """Returns the backbone's features.

        Args:
            x: A batch of raw samples.
            tasks: Each row's task, or one task for all rows. Only a backbone with `takes_task` uses it.
        """
        return self.answer(x, tasks)[0]

    def answer(self, x: Tensor, tasks: Tasks = None) -> tuple[Tensor, Tensor]:
        """Returns the features and the unmasked logits of all outputs, for the arguments of `features`."""
        features = self.run_backbone(x, tasks)
        return features, self.heads(features)

    def mask(self, logits: Tensor, task: Tensor | int) -> Tensor:
        """Sets the logits that samples of `task` may not use to `-inf`."""
        # A shared head has one mask for all tasks.
        return logits.masked_fill(self.hidden[0 if self.shared_head else task], -torch.inf)

    def forward(self, x: Tensor, task: Tasks = None, are_features: bool = False, tasks: Tasks = None) -> Any:
        """Returns the masked logits if `task` is given, and otherwise the features and the unmasked logits.

        Args:
            x: A batch of raw samples, or of features.
            task: Each row's task, or one task for all rows. The outputs that it may not use are set to `-inf`.
            are_features: Whether `x` holds features, so that the backbone is skipped.
            tasks: The rows' tasks for a backbone with `takes_task`, when the logits are not to be masked.
        """
        features, logits = (x, self.heads(x)) if are_features else self.answer(x, tasks if task is None else task)
        for key in self.logit_layers:
            logits = self.parts[key](logits)
        return (features, logits) if task is None else self.mask(logits, task)

    def heads_of(self, tasks: list[int]) -> Tensor:
        """Returns a mask of outputs for each head of these tasks. It is true at the outputs that they trained."""
        return torch.stack([self.owns[sharing].any(0) for sharing in self._by_head(tasks)])

    def old_and_new(self, task: int) -> tuple[Tensor, Tensor]:
        """Returns two masks: the outputs of the tasks before `task`, and those that `task` is the first to use."""
        old = self.owns[:task].any(0)
        return old, self.owns[task] & ~old

    def shared_parameters(self) -> dict[str, nn.Parameter]:
        """Returns the trained parameters that all tasks use, by name. Heads of single tasks are left out."""
        heads = set() if self.shared_head else set(self.heads.parameters())
        return {name: each for name, each in self.named_parameters() if each.requires_grad and each not in heads}

    def batch_norms(self) -> nn.ModuleList:
        return nn.ModuleList(layer for layer in self.modules() if isinstance(layer, _BatchNorm))

    @property
    def blueprint(self) -> str | None:
        """How a pretrained backbone was built. It is looked for in all modules, since a subclass may wrap it."""
        return next((str(each.blueprint) for each in self.backbone.modules() if hasattr(each, "blueprint")), None)

    def record(self) -> dict[str, Any]:
        """Returns what a checkpoint needs besides the weights."""
        frozen = [name for name, parameter in self.named_parameters() if not parameter.requires_grad]
        return {"blueprint": self.blueprint, "frozen_parameters": frozen, "frozen_layers": self.frozen_layers}

    def load_record(self, record: dict[str, Any]) -> None:
        if record["frozen_parameters"] is not None:  # Otherwise it stays as it was built.
            self.frozen_layers = dict(record["frozen_layers"])
            for name, parameter in self.named_parameters():
                parameter.requires_grad_(name not in record["frozen_parameters"])

    def example(self) -> Tensor:
        """Returns a batch of two raw samples, all zeros."""
        return torch.zeros(2, *self.sample_shape, device=self.mean.device)

    @torch.no_grad()
    def trace(self, kind: type[nn.Module]) -> list[tuple[Any, Tensor]]:
        """Runs the backbone on the example. Returns each call of a layer of this kind: the layer and its input."""
        calls: list[tuple[Any, Tensor]] = []
        with ExitStack() as hooks, evaluating(self.backbone):
            for layer in self.backbone.modules():
                if isinstance(layer, kind):
                    hooks.enter_context(layer.register_forward_pre_hook(lambda each, x: calls.append((each, x[0]))))
            self.run_backbone(self.example())
        return calls

    def _name_of(self, layer: nn.Module) -> str:
        for name, each in self.named_modules():
            if name and each is layer:
                return name
        raise UsageError(
            f"freeze and unfreeze take one of the network's layers, such as network.backbone, not {layer!r}"
        )

    def _by_head(self, tasks: Iterable[int]) -> Iterable[list[int]]:
        heads = self.head_of_task or range(len(self.owns))
        return [list(tasks)] if self.shared_head else map_reduce(tasks, heads.__getitem__).values()

    def _told(self, x: Tensor, tasks: Tasks) -> Tensor | None:
        """Returns the tasks to pass to the backbone.

        With a shared head, a sample's task is unknown at test time. The backbone then gets the tasks only in
        training.
        """
        if self.shared_head and not self.training:
            return None
        return x.new_full((x.shape[0],), tasks, dtype=torch.long) if isinstance(tasks, int) else tasks

    def run_backbone(self, x: Tensor, tasks: Tasks = None) -> Tensor:
        z = self.normalize(x)
        output = self.backbone(z, self._told(x, tasks)) if self.takes_task else self.backbone(z)
        if not isinstance(output, Tensor):
            when = "in training" if self.backbone.training else "in evaluation"
            raise UsageError(
                f"the model returns a {type(output).__name__} {when}, where one tensor is needed: "
                "turn its further outputs off, or wrap it in a module that returns the one to use"
            )
        return output if output.ndim == 2 else output.flatten(1)

    def _count_outputs(self, needed: int) -> int:
        return needed

    @torch.no_grad()
    def _count_features(self) -> int:
        try:
            with evaluating(self.backbone):
                return self.run_backbone(self.example()).shape[1]
        except (RuntimeError, AttributeError, IndexError, TypeError) as error:
            embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in self.backbone.modules())
            require(
                self.takes_tokens or not embeds, "the backbone has an embedding: for tokens, set data.axes to NT"
            )
            told = " and a task of None" if self.takes_task else ""
            raise UsageError(
                f"the backbone gives no features for samples of shape {self.sample_shape}{told}: {error}"
            ) from error
