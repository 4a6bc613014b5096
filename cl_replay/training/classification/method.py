"""A run's objectives, updates and readouts, and all that they remember."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cl_replay.common.devices import placed
from cl_replay.common.seeding import seeded
from cl_replay.errors import require, require_choice
from cl_replay.models.network import Network
from cl_replay.replay.buffers import Buffer, Memory
from cl_replay.replay.initial_weights import grown
from cl_replay.replay.objectives import CrossEntropy, Objective, Penalty
from cl_replay.replay.part import Combination, Part, defines
from cl_replay.replay.parts.access import Tensors, View
from cl_replay.replay.parts.columns import Columns, sample_keys
from cl_replay.replay.parts.teacher import Teacher
from cl_replay.replay.readouts import Readout
from cl_replay.replay.retrieval import Retrieval
from cl_replay.replay.similarity.probe import evaluating
from cl_replay.replay.updates import Update
from cl_replay.settings.description import describe, distinct_names

RETRIEVAL, BUFFER = "retrieval", "buffer"
UPDATE_HOOKS = (
    *("gradient", "after_step", "evaluation_weights"),
    *("build", "hold_out", "before_task", "change_batch", "on_store", "after_task"),
)
P = TypeVar("P", bound=Part)
Viewer = Callable[[str], AbstractContextManager[View]]
"""Opens a view for the part with this key."""


class Method:
    """Each part has a key, under which its state is stored and its draws are seeded."""

    def __init__(
        self,
        objectives: list[Objective],
        update: Update | Sequence[Update] | None,
        readout: Readout | Sequence[Readout],
        others: Combination,
        buffer: Buffer,
    ) -> None:
        updates, readouts = _listed(update or []), _listed(readout)
        require(objectives and readouts, "model.objective and model.readout must each hold one or more")
        # A part that is both an objective and an update is one part with one state, wherever it is given.
        both = [describe(each) for each in objectives if isinstance(each, Update)]
        objectives += [each for each in updates if isinstance(each, Objective) and describe(each) not in both]
        updates = [each for each in updates if not isinstance(each, Objective)]
        self.objectives = {f"objective {number}": each for number, each in enumerate(objectives)}
        if all(isinstance(each, Penalty) for each in objectives):
            self.objectives = {"objective": CrossEntropy(), **self.objectives}
        self.updates: dict[str, Update] = {
            key: each for key, each in self.objectives.items() if isinstance(each, Update)
        }
        self.updates |= {f"update {number}": each for number, each in enumerate(updates)}
        self.readouts = dict(zip(distinct_names(readouts), readouts, strict=True))
        self.retrieval: Retrieval | None = others.retrieval
        self.parts: dict[str, Part] = {**self.updates, **self.objectives, **self.readouts}
        self.parts |= {RETRIEVAL: self.retrieval} if self.retrieval else {}
        self.keys_in_steps = [key for key in self.parts if key not in self.readouts]
        self.keys_in_steps += [BUFFER] if getattr(buffer, "sees_steps", False) else []
        self.losses = {key: x.penalty if isinstance(x, Penalty) else x.loss for key, x in self.objectives.items()}
        self.needs_old_heads = any(each.needs_old_heads for each in objectives)
        self.layers = list(dict.fromkeys(name for part in self.parts.values() for name in _layers_of(part)))
        self.batch_changers = self.defining("change_batch")
        self.others, others.parts = others, list(self.parts.values())
        self._check(objectives, updates)

        self.states: dict[str, Tensors] = defaultdict(dict)
        self.fitted: dict[str, Tensors] = {}
        """For each readout that has been fitted to the present weights."""
        self.held_out: dict[int, Tensor] = {}
        """For each task, the positions that the present task's stages leave out."""
        self.stored_columns, self.task_columns = Columns(), Columns()
        """What `on_store` and `before_task` have recorded."""
        self.teacher: Teacher | None = None
        self._teacher_weights: Tensors | None = None

    def _check(self, objectives: list[Objective], updates: list[Update]) -> None:
        strategy = self.others.strategy
        for update in updates:
            acts = any(defines(update, hook) for hook in UPDATE_HOOKS)
            require(
                acts, f"the update {type(update).__name__} does nothing: define one of {', '.join(UPDATE_HOOKS)}"
            )
        for objective in objectives:
            require(
                not objective.needs_replay or (strategy.replays and strategy.learns_in_turn),
                f"{type(objective).__name__} is for replayed samples, and {type(strategy).__name__} replays none "
                "beside new ones: choose another model.objective, such as CrossEntropy",
            )
        whole = [type(objective).__name__ for objective in objectives if objective.has_cross_entropy]
        require(
            len(whole) < 2, f"{' and '.join(whole)} each hold a cross-entropy, which would count twice: keep one"
        )
        require(self.readouts.keys().isdisjoint(self.batch_changers), "a readout has no steps for change_batch")
        require(
            not (self.others.is_online and self.defining("hold_out")),
            "an online buffer is offered every sample after its step, so none can be held out",
        )
        for part in self.parts.values():
            part.check_with(self.others)

    @property
    def may_skip_weights(self) -> bool:
        """Whether a step may leave weights without a gradient: a part can skip its module, or freeze a layer."""
        is_users = (not type(part).__module__.startswith("cl_replay.") for part in self.parts.values())
        return bool(self.defining("build")) or any(is_users)

    def defining(self, hook: str) -> dict[str, Part]:
        return {key: part for key, part in self.parts.items() if defines(part, hook)}

    def build(self, scenario: str, network: Network, seed: int) -> None:
        """Lets each part refuse the network, and hangs their modules in it."""
        self.others.classes, self.others.opens_all = network.owns.sum(1).tolist(), network.opens_all
        if isinstance(network.heads, nn.Identity):
            self.others.head = ""
        for name in self.layers:
            require_choice("needs_layers", name, [own for own, _ in network.backbone.named_modules() if own])
        for key, part in self.parts.items():
            who = type(part).__name__
            part.check(scenario)
            part.check_with(self.others)
            require(
                network.has_features or not part.needs_features,
                f"{who} needs features: the model's last layer must be an nn.Linear",
            )
            with seeded(seed, f"weights of {key}"), evaluating(network):
                module = part.build(network)
            if module is not None or part.changes_logits:
                require(isinstance(module, nn.Module), f"{who}.build must return an nn.Module, not {module!r}")
                # A copy, or a module that the part holds would carry its training into the part's next run.
                is_held = any(value is module for value in vars(part).values())
                network.parts[_module_name(key)] = copy.deepcopy(module) if is_held else module  # type: ignore[assignment]
                network.logit_layers += [_module_name(key)] * part.changes_logits

    def module_of(self, key: str, network: Network) -> nn.Module | None:
        return dict(network.parts.items()).get(_module_name(key))

    def notes(self) -> list[str]:
        return [note for part in self.parts.values() for note in part.notes(self.others)]

    def states_of_steps(self) -> list[Tensor]:
        return [value for key in self.keys_in_steps for value in self.states[key].values()]

    def state_of(self, key: str, device: torch.device) -> Tensors:
        state = self.states[key]
        state.update(placed(state, device))
        return state

    def make_teacher(self, network: Network, learned: list[int]) -> None:
        """The network as it is now, or after a resume as it was when the task began."""
        needs_copy = any(each.needs_teacher for each in self.objectives.values())
        if self.teacher is not None or not learned or not (needs_copy or self.needs_old_heads):
            return
        self.teacher = Teacher.of(network.heads_of(learned))
        if needs_copy:
            self.teacher.network = copy.deepcopy(network).eval().requires_grad_(False)
            if self._teacher_weights:
                self.teacher.network.load_state_dict(self._teacher_weights)

    def record(self, hook: str, count: int, viewer: Viewer) -> Tensors:
        """The columns that the parts' `before_task` or `on_store` give for `count` samples."""
        found: Tensors = {}
        for key, part in self.defining(hook).items():
            with viewer(key) as view:
                given = getattr(part, hook)(view) or {}
            who = f"{type(part).__name__}.{hook}"
            require(isinstance(given, dict), f"{who} must return its columns by name, as a dict")
            for name, rows in given.items():
                fits = isinstance(rows, Tensor) and rows.shape[:1] == (count,)
                require(fits, f"{who}: the column {name!r} must be a tensor with a row for each of {count} samples")
                same = name not in found or torch.equal(found[name], rows.to(found[name].device))
                require(same, f"{who}: another part has a column {name!r}")
                found[name] = rows.detach()
        return found

    def idle_outputs(self, network: Network, stage: list[int]) -> Tensor:
        """The outputs that neither a task of the stage nor distillation trains."""
        idle = network.unused_outputs(stage)
        if self.teacher and self.needs_old_heads:
            idle[self.teacher.outputs[self.teacher.outputs >= 0]] = False
        return idle

    def evaluation_weights(self, device: torch.device) -> Tensors:
        weights: Tensors = {}
        for key, update in self.updates.items():
            own = update.evaluation_weights(self.state_of(key, device))
            require(weights.keys().isdisjoint(own), "two updates give the weights to evaluate with: keep one")
            weights |= own
        return weights

    def end_task(self) -> None:
        self.task_columns, self.fitted, self.held_out = Columns(), {}, {}
        self.teacher = self._teacher_weights = None

    def check_states(self) -> None:
        for key, state in [*self.states.items(), *self.fitted.items()]:
            for name, value in state.items():
                require(
                    isinstance(value, Tensor), f"{key} keeps a {type(value).__name__} as {name!r}: use a tensor"
                )

    def state_bytes(self, network: Network) -> int:
        """Of all that the method holds besides the memory's samples and their columns."""
        teacher = self.teacher.network if self.teacher else None
        modules = [network.parts] if teacher is None else [network.parts, teacher]
        weights = sum(value.nbytes for module in modules for value in (*module.parameters(), *module.buffers()))
        states = sum(part.state_bytes(self.states[key]) for key, part in self.parts.items())
        states += sum(value.nbytes for value in self.states.get(BUFFER, {}).values())
        return weights + states + self.task_columns.nbytes

    def grow(self, before: int, now: int) -> None:
        """To the outputs of an extension: each part's state, and each column with an entry for each output."""
        self.fitted = {}
        for key, part in self.parts.items():
            part.grow(self.states[key], before, now)
        for name, rows in self._columns_by_output(before).items():
            self.stored_columns.values[name] = grown(rows, [len(rows), now], -torch.inf)

    def forget(self, memory: Memory, removed: list[Tensor], network: Network) -> None:
        """Drops these positions of each task from the memory and its columns, and the retired outputs too."""
        memory.drop(removed)
        self.stored_columns.keep(sample_keys(dict(enumerate(memory.kept))))
        for rows in self._columns_by_output(network.num_outputs).values():
            rows[:, list(network.retired)] = -torch.inf

    def _columns_by_output(self, outputs: int) -> Tensors:
        columns = self.stored_columns.values.items()
        return {name: rows for name, rows in columns if rows.shape[1:] == (outputs,) and rows.is_floating_point()}

    def state_dict(self) -> dict[str, Any]:
        teacher = self.teacher.network if self.teacher else None
        return {
            "states": dict(self.states),
            "fitted": self.fitted,
            "stored_columns": self.stored_columns.saved(),
            "task_columns": self.task_columns.saved(),
            "held_out": self.held_out,
            "teacher": self._teacher_weights if teacher is None else teacher.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.states, self.fitted, self.held_out = (
            defaultdict(dict, state["states"]),
            state["fitted"],
            state["held_out"],
        )
        self.stored_columns, self.task_columns = Columns(state["stored_columns"]), Columns(state["task_columns"])
        self.teacher, self._teacher_weights = None, state["teacher"]


def _listed(given: P | Sequence[P]) -> list[P]:
    return [given] if isinstance(given, Part) else list(given)


def _module_name(key: str) -> str:
    return key.replace(".", " ")


def _layers_of(part: Part) -> Sequence[str]:
    require(not isinstance(part.needs_layers, str), f"{type(part).__name__}.needs_layers must be a list of names")
    return part.needs_layers
