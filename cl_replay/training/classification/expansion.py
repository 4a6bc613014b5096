"""Lets parts change the network's shape between tasks, and repeats those changes when a checkpoint is loaded."""

import inspect

import torch
from torch import nn

from cl_replay.common.devices import avoid_channels_last
from cl_replay.common.seeding import seeded
from cl_replay.errors import require
from cl_replay.replay.initial_weights import grown
from cl_replay.replay.learner import Learner
from cl_replay.replay.similarity.probe import evaluating
from cl_replay.training.classification.method import Method

Shapes = dict[str, torch.Size]


def shapes_of(network: nn.Module) -> Shapes:
    return {name: x.shape for name, x in network.state_dict().items() if isinstance(x, torch.Tensor)}


def expand(method: Method, task: int, seed: int) -> None:
    """Calls the parts' `expand` for this task, unless that has been done."""
    network, parts = method.network, method.defining("expand")
    if not parts or task < method.expanded:
        return
    require(
        network.takes_task or "task" not in inspect.signature(network.backbone.forward).parameters,
        "the backbone's forward has a task, which it gets only if its class sets takes_task = True",
    )
    before = shapes_of(network)
    with torch.inference_mode(False), torch.no_grad(), evaluating(network):
        for key, part in parts.items():
            with seeded(seed, f"expand {key}", task):
                old = set(network.modules())
                module = part.expand(network, task)
                require(
                    not isinstance(module, nn.Module)
                    or set(module.modules()).isdisjoint(network.backbone.modules()),
                    f"{type(part).__name__}.expand returns only a module of its own: assign network.backbone",
                )
                network.adopt(set(network.modules()) - old)
                method.set_module(key, module)
                network.to(network.mean.device, network.mean.dtype)  # New layers are made on the CPU, in float32.
                network.fit_heads()
    avoid_channels_last(network, network.mean.device)
    _follow(method, before, shapes_of(network))
    method.expanded = task + 1


def repeat_expansions(method: Method, learner: Learner, finished: int, seed: int) -> None:
    """Grows the network to a checkpoint's shape. `method` and `learner` must have been loaded from it already."""
    states, method.states = method.states, {}  # These have their shapes already.
    for task in range(len(learner.plans) if method.defining("expand") else 0):
        if task == finished:
            method.make_teacher(learner.learned_tasks(task))
        expand(method, task, seed)
    method.states = states


def _follow(method: Method, before: Shapes, now: Shapes) -> None:
    """Resizes the state that parts keep for each weight, such as its average, after that weight has changed shape.

    New entries are 0. If the weight is gone, its state is dropped.
    """
    for state in method.states.values():
        for name, value in list(state.items()):
            weight = name.rpartition(" ")[2]
            if value.shape == before.get(weight) != now.get(weight):
                del state[name]
                if len(shape := now.get(weight, ())) == value.ndim > 0:
                    state[name] = grown(value[tuple(map(slice, shape))], shape)
