"""A run's parts (its objectives, updates, readouts and retrieval), and the state that is kept for them."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from cl_replay.common.devices import placed
from cl_replay.common.seeding import seeded
from cl_replay.errors import require, require_choice
from cl_replay.models.network import Network
from cl_replay.replay.buffers import Buffer
from cl_replay.replay.initial_weights import grown
from cl_replay.replay.objectives import CrossEntropy, Objective, Penalty
from cl_replay.replay.part import Combination, Part, defines
from cl_replay.replay.parts.access import Outputs, Tensors, View
from cl_replay.replay.parts.columns import Columns
from cl_replay.replay.parts.teacher import OldHeads
from cl_replay.replay.plan import PlannedStage
from cl_replay.replay.readouts import Readout
from cl_replay.replay.readouts.base import FACTOR
from cl_replay.replay.retrieval import Retrieval
from cl_replay.replay.similarity.probe import evaluating, using_weights
from cl_replay.replay.updates import Update
from cl_replay.settings.description import describe, distinct_names

RETRIEVAL, BUFFER = "retrieval", "buffer"
UPDATE_HOOKS = (
    "gradient",
    "after_step",
    "evaluation_weights",
    "build",
    "expand",
    "hold_out",
    "before_task",
    "change_batch",
    "on_store",
    "after_task",
)
Viewer = Callable[[str], AbstractContextManager[View]]
"""Opens a view for the part with this key."""


class Method:
    """Holds a run's parts and everything that they remember, since the parts themselves hold no state.

    Each part has a key, such as `objective 0`. The key names the part's state and seeds its random draws.
    """

    network: Network
    """It is set by `build`."""
    expanded = 0
    """The number of tasks for which the parts' `expand` has been called."""

    def __init__(
        self,
        objectives: list[Objective],
        updates: list[Update],
        readouts: list[Readout],
        others: Combination,
        buffer: Buffer,
    ) -> None:
        require(objectives and readouts, "model.objective and model.readout must each hold one or more")
        # A part that is both an objective and an update is one part with one state, wherever it is given.
        given = describe(objectives)
        objectives += [each for each in updates if isinstance(each, Objective) and describe(each) not in given]
        updates = [each for each in updates if not isinstance(each, Objective)]
        self.objectives = {f"objective {number}": each for number, each in enumerate(objectives)}
        if all(isinstance(each, Penalty) for each in objectives):
            self.objectives = {"objective": CrossEntropy(), **self.objectives}
        self.losses: dict[str, Callable[[Outputs], Any]] = {
            key: x.penalty if isinstance(x, Penalty) else x.loss for key, x in self.objectives.items()
        }
        self.of_stages = {f"stage objective {n}": each for n, each in enumerate(others.strategy.objectives())}
        self.objectives |= self.of_stages
        self.updates: dict[str, Update] = {
            key: each for key, each in self.objectives.items() if isinstance(each, Update)
        }
        self.updates |= {f"update {number}": each for number, each in enumerate(updates)}
        self.readouts = dict(zip(distinct_names(readouts), readouts, strict=True))
        self.retrieval: Retrieval | None = others.retrieval
        self.parts: dict[str, Part] = {**self.updates, **self.objectives, **self.readouts}
        if self.retrieval:
            self.parts[RETRIEVAL] = self.retrieval
        self.keys_in_steps = [key for key in self.parts if key not in self.readouts]
        if getattr(buffer, "sees_steps", False):
            self.keys_in_steps.append(BUFFER)
        self.batch_changers = self.defining("change_batch")
        self.others, others.parts = others, list(self.parts.values())
        self._check(objectives, updates)
        self.layers = list(dict.fromkeys(name for part in others.parts for name in part.needs_layers))

        self.states: dict[str, Tensors] = defaultdict(dict)
        self.stored_columns = Columns()
        """What `on_store` has recorded."""
        self.end_task()

    def end_task(self) -> None:
        """Clears the state that lasts for only one task."""
        self.task_columns = Columns()
        """What `before_task` has recorded."""
        self.fitted: dict[str, Tensors] = {}
        """What each readout's `fit` returned, if it has been fitted to the current weights."""
        self.held_out: dict[int, Tensor] = {}
        """For each task, the positions that the present task's stages leave out."""
        self.old_heads: OldHeads | None = None
        self.teacher: Network | None = None
        self._teacher_weights: Tensors | None = None

    def _check(self, objectives: list[Objective], updates: list[Update]) -> None:
        others, strategy = self.others, self.others.strategy
        for update in updates:
            require(
                any(defines(update, hook) for hook in UPDATE_HOOKS),
                f"the update {type(update).__name__} does nothing: define one of {', '.join(UPDATE_HOOKS)}",
            )
        for objective in objectives:
            require(
                not objective.needs_replay or (strategy.replays and strategy.learns_in_turn),
                f"{type(objective).__name__} is for replayed samples, and {type(strategy).__name__} replays none "
                "beside new ones: choose another model.objective, such as CrossEntropy",
            )
        whole = [type(objective).__name__ for objective in objectives if objective.has_cross_entropy]
        require(
            len(whole) < 2, f"{' and '.join(whole)} each include a cross-entropy, which would count twice: keep one"
        )
        require(self.readouts.keys().isdisjoint(self.batch_changers), "a readout has no steps for change_batch")
        require(
            not (others.is_online and self.defining("hold_out")),
            "an online buffer is offered every sample after its step, so none can be held out",
        )
        for part in others.parts:
            require(
                not isinstance(part.needs_layers, str),
                f"{type(part).__name__}.needs_layers must be a list of names",
            )
            part.check_with(others)

    @property
    def may_skip_weights(self) -> bool:
        """Whether a step may leave weights without a gradient: a part can skip its module, or freeze a layer."""
        has_own = any(not part.__module__.startswith("cl_replay.") for part in self.others.parts)
        return has_own or bool(self.defining("build")) or (hasattr(self, "network") and self.network.takes_task)

    def losses_in(self, stage: PlannedStage) -> dict[str, Callable[[Outputs], Any]]:
        """The terms of a stage's loss, by their parts' keys."""
        own = [(key, x.loss) for key, x in self.of_stages.items() if describe(x) == stage.settings.get("objective")]
        return dict(own[:1]) or self.losses

    def defining(self, hook: str) -> dict[str, Part]:
        """The parts that override this hook, by their keys."""
        return {key: part for key, part in self.parts.items() if defines(part, hook)}

    def build(self, network: Network, scenario: str, seed: int) -> None:
        """Lets each part check the network, and adds the parts' own modules to it."""
        self.network, self.expanded, others = network, 0, self.others
        others.classes, others.opens_all = network.owns.sum(1).tolist(), network.opens_all
        if isinstance(network.heads, nn.Identity):
            others.head = ""
        for key, part in self.parts.items():
            part.check(scenario)
            part.check_with(others)
            require(
                network.has_features or not part.needs_features,
                f"{type(part).__name__} needs features: the model's last layer must be an nn.Linear",
            )
            with seeded(seed, f"weights of {key}"), evaluating(network):
                module = part.build(network)
            require(
                module is not None or not part.changes_logits,
                f"{type(part).__name__}.build must return an nn.Module",
            )
            self.set_module(key, module)
            if part.changes_logits:
                network.logit_layers.append(_module_name(key))
        for layer in self.layers:
            require_choice("needs_layers", layer, [name for name, _ in network.backbone.named_modules() if name])

    def set_module(self, key: str, module: Any) -> None:
        """Adds the module that a part's `build` or `expand` has returned to the network."""
        if module is not None:
            part = self.parts[key]
            require(
                isinstance(module, nn.Module), f"{type(part).__name__} must return an nn.Module, not {module!r}"
            )
            # A module that the part holds is copied, so that its training does not carry over to the next run.
            is_held = any(value is module for value in vars(part).values())
            self.network.parts[_module_name(key)] = copy.deepcopy(module) if is_held else module

    def module_of(self, key: str) -> nn.Module | None:
        return getattr(self.network.parts, _module_name(key), None)

    def state_of(self, key: str) -> Tensors:
        state = self.states[key]
        state.update(placed(state, self.network.mean.device))
        return state

    def states_of_steps(self) -> list[Tensor]:
        return [value for key in self.keys_in_steps for value in self.states[key].values()]

    def notes(self) -> list[str]:
        return [note for part in self.others.parts for note in part.notes(self.others)]

    def make_teacher(self, learned: list[int]) -> None:
        """Makes the frozen copy of the network, or of its old heads, that distillation needs.

        After a resume, the teacher gets the weights that the network had when the task began.
        """
        objectives = self.objectives.values()
        if learned and any(each.needs_old_heads for each in objectives):
            self.old_heads = OldHeads(self.network.heads_of(learned))
        if learned and any(each.needs_teacher for each in objectives):
            # If a teacher exists already, it was copied before the network grew, and must keep that shape.
            self.teacher = self.teacher or copy.deepcopy(self.network).eval().requires_grad_(False)
            self.teacher.to(self.network.mean.device, self.network.mean.dtype)
            if self._teacher_weights:
                self.teacher.load_state_dict(self._teacher_weights)
            self._teacher_weights = self.teacher.state_dict()

    def record(self, hook: str, count: int, viewer: Viewer) -> Tensors:
        """Calls the parts' `before_task` or `on_store`, and returns their columns for `count` samples."""
        found: Tensors = {}
        for key, part in self.defining(hook).items():
            with viewer(key) as view:
                given = getattr(part, hook)(view) or {}
            who = f"{type(part).__name__}.{hook}"
            require(isinstance(given, dict), f"{who} must return its columns by name, as a dict")
            for name, rows in given.items():
                require(
                    isinstance(rows, Tensor) and rows.shape[:1] == (count,),
                    f"{who}: the column {name!r} must be a tensor with a row for each of {count} samples",
                )
                require(
                    name not in found or found[name].cpu().equal(rows.cpu()),
                    f"{who}: another part has a column {name!r}",
                )
                found[name] = rows.detach()
        return found

    def idle_outputs(self, stage: list[int]) -> Tensor:
        """The outputs that neither a task of the stage nor distillation trains."""
        idle = self.network.hidden[stage].all(0)
        return idle & ~self.old_heads.heads.any(0) if self.old_heads else idle

    def evaluation_weights(self) -> AbstractContextManager[None]:
        """A context in which the network has the weights that an update wants evaluated, such as an average."""
        wanted: Tensors = {}
        for key, update in self.updates.items():
            given = update.evaluation_weights(self.state_of(key))
            require(wanted.keys().isdisjoint(given), "two updates give the weights to evaluate with: keep one")
            wanted |= given
        return using_weights(self.network, wanted)

    def scores(self, x: Tensor, task: int, readouts: Sequence[str], are_features: bool = False) -> list[Tensor]:
        """Returns the logits, followed by each readout's scores. Validation, `test` and `predict` all use this."""
        with self.evaluation_weights():
            features, logits = self.network(x, are_features=are_features, tasks=task)
        found = [logits]
        for name in readouts:
            readout = self.readouts[name]
            require(
                name in self.fitted or not defines(readout, "fit"),
                f"{name} is not fitted to these weights: "
                "use a checkpoint from the end of a task of a run that had it",
            )
            scores = readout.calibrated_scores(features, logits, placed(self.fitted.get(name, {}), x.device))
            require(scores.shape == logits.shape, f"{name} must score all {logits.shape[1]} outputs of each sample")
            found.append(scores)
        return found

    def gives_logits(self, readout: str) -> bool:
        """Whether a softmax turns that readout's `scores` into probabilities."""
        return self.readouts[readout].gives_logits or FACTOR in self.fitted.get(readout, {})

    def check_states(self) -> None:
        for key, state in [*self.states.items(), *self.fitted.items()]:
            for name, value in state.items():
                require(
                    isinstance(value, Tensor), f"{key} keeps a {type(value).__name__} as {name!r}: use a tensor"
                )

    def state_bytes(self) -> int:
        """The size of all that the method stores, apart from the buffer's samples and their columns."""
        modules = nn.ModuleList(filter(None, [self.network.parts, self.teacher]))
        tensors = [*modules.parameters(), *modules.buffers(), *self.states.get(BUFFER, {}).values()]
        declared = sum(part.state_bytes(self.states[key]) for key, part in self.parts.items())
        return sum(tensor.nbytes for tensor in tensors) + declared + self.task_columns.nbytes

    def grow(self, before: int) -> None:
        """Grows the parts' states and columns for an extension. `before` is the parent's number of outputs."""
        self.fitted, now, weights = {}, self.network.num_outputs, self.network.state_dict()
        for key, part in self.parts.items():
            part.grow(self.states[key], before, now)
            # A table's inputs grow too, and with them what a part keeps for each weight.
            for name, value in self.states[key].items():
                if (weight := weights.get(name.rpartition(" ")[2])) is not None and weight.ndim == value.ndim == 2:
                    self.states[key][name] = grown(value, weight.shape)
        for name, rows in self._columns_by_output(before).items():
            self.stored_columns.values[name] = grown(rows, [len(rows), now], -torch.inf)

    def forget_retired(self) -> None:
        for rows in self._columns_by_output(self.network.num_outputs).values():
            rows[:, self.network.retired] = -torch.inf

    def _columns_by_output(self, outputs: int) -> Tensors:
        columns = self.stored_columns.values.items()
        return {name: rows for name, rows in columns if rows.shape[1:] == (outputs,) and rows.is_floating_point()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "states": dict(self.states),
            "fitted": self.fitted,
            "stored_columns": self.stored_columns.saved(),
            "task_columns": self.task_columns.saved(),
            "held_out": self.held_out,
            "teacher": self._teacher_weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.end_task()
        self.states = defaultdict(dict, state["states"])
        self.fitted = state["fitted"]
        self.stored_columns = Columns(state["stored_columns"])
        self.task_columns = Columns(state["task_columns"])
        self.held_out = state["held_out"]
        self._teacher_weights = state["teacher"]


def _module_name(key: str) -> str:
    return key.replace(".", " ")
