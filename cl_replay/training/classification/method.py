"""A run's objectives, updates and readouts, and all that they remember."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cl_replay.devices import placed
from cl_replay.errors import require, require_choice
from cl_replay.models.network import Network
from cl_replay.replay.access import Tensors, View
from cl_replay.replay.buffers import Memory
from cl_replay.replay.columns import Columns
from cl_replay.replay.initial_weights import grown
from cl_replay.replay.objectives import CrossEntropy, Objective, Penalty
from cl_replay.replay.part import Combination, Part, defines
from cl_replay.replay.probe import evaluating
from cl_replay.replay.readouts import Readout
from cl_replay.replay.retrieval import Retrieval
from cl_replay.replay.teacher import Teacher
from cl_replay.replay.updates import Update
from cl_replay.seeding import seeded
from cl_replay.settings import describe, distinct_names

RETRIEVAL, BUFFER = "retrieval", "buffer"
P = TypeVar("P", bound=Part)
Viewer = Callable[[str], AbstractContextManager[View]]
"""Opens a view for the part with this key."""


class Method:
    """Each part has a key, under which its state is stored and its draws are seeded."""

    def __init__(
        self,
        objective: Objective | Sequence[Objective],
        update: Update | Sequence[Update] | None,
        readout: Readout | Sequence[Readout],
        others: Combination,
        buffer_sees_steps: bool = False,
    ) -> None:
        objectives, updates, readouts = _listed(objective), _listed(update or []), _listed(readout)
        require(objectives and readouts, "model.objective and model.readout must each hold one or more")
        # A part that is both an objective and an update is one part with one state, wherever it is given.
        both = [each for each in objectives if isinstance(each, Update)]
        objectives += [u for u in updates if isinstance(u, Objective) and describe(u) not in map(describe, both)]
        updates = [each for each in updates if not isinstance(each, Objective)]
        self.retrieval: Retrieval | None = others.retrieval
        self.given: list[Part] = [*objectives, *updates, *readouts, *filter(None, [self.retrieval])]
        _check_updates(updates)
        self.others, others.parts = others, self.given
        _check_objectives(objectives, others)
        for part in self.given:
            part.check_with(others)
        self.objectives = {f"objective {n}": each for n, each in enumerate(objectives)}
        if all(isinstance(each, Penalty) for each in self.objectives.values()):
            self.objectives = {"objective": CrossEntropy(), **self.objectives}
        self.updates: dict[str, Update] = {
            f"objective {n}": each for n, each in enumerate(objectives) if isinstance(each, Update)
        }
        self.updates |= {f"update {number}": each for number, each in enumerate(updates)}
        self.readouts = dict(zip(distinct_names(readouts), readouts, strict=True))
        self.needs_old_heads = any(each.needs_old_heads for each in self.objectives.values())
        self.terms = [
            (key, each.penalty if isinstance(each, Penalty) else each.loss) for key, each in self.objectives.items()
        ]
        parts: dict[str, Part] = {**self.updates, **self.objectives, **self.readouts}
        parts |= {RETRIEVAL: self.retrieval} if self.retrieval else {}
        self.keys_in_steps = [key for key in parts if key not in self.readouts] + [BUFFER] * buffer_sees_steps
        self.parts = parts
        self.layers = list(dict.fromkeys(name for part in self.given for name in _layers_of(part)))
        self.batch_changers = self.defining("change_batch")
        for part in self.batch_changers.values():
            require(not isinstance(part, Readout), "a readout has no steps, so it cannot define change_batch")
        is_fixed = not (others.is_online and self.defining("hold_out"))
        require(is_fixed, "an online buffer is offered every sample after its step, so none can be held out")
        self.held_out: dict[int, Tensor] = {}
        """For each task, the positions that the present task's stages leave out."""
        self.states: dict[str, Tensors] = defaultdict(dict)
        self.fitted: dict[str, Tensors] = {}
        """For each readout that has been fitted to the present weights."""
        self.stored_columns = Columns()
        self.slot_columns: Tensors = {}
        """In place of `stored_columns` with an online buffer: a row for each of its slots."""
        self.task_columns = Columns()
        self.teacher: Teacher | None = None
        self._teacher_weights: Tensors | None = None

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
        notes = [note for part in self.given for note in part.notes(self.others)]
        fits = [(readout, self.fitted[key]) for key, readout in self.readouts.items() if key in self.fitted]
        return notes + [note for readout, fitted in fits for note in readout.notes_on_fit(fitted)]

    def state_of(self, key: str, device: torch.device) -> Tensors:
        state = self.states[key]
        state.update(placed(state, device))
        return state

    def columns_of(self, positions: dict[int, Tensor]) -> Tensors:
        stored, of_task = self.stored_columns.table(positions), self.task_columns.table(positions)
        twice = sorted(stored.keys() & of_task.keys())
        require(not twice, f"both before_task and on_store record the columns {twice}: rename them")
        return stored | of_task

    def appoint_teacher(self, network: Network, learned: list[int]) -> None:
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

    @property
    def column_bytes(self) -> int:
        return self.stored_columns.nbytes + sum(rows.nbytes for rows in self.slot_columns.values())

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
        for columns, name in self._columns_by_output(before):
            columns[name] = grown(columns[name], [len(columns[name]), now], -torch.inf)

    def forget(self, memory: Memory, removed: list[Tensor], retired: Sequence[int], outputs: int) -> None:
        """Drops these positions of each task from the memory and its columns, and the `retired` outputs too."""
        slots = memory.drop(removed)
        self.slot_columns = {name: rows[slots] for name, rows in self.slot_columns.items()}
        self.stored_columns.keep(memory.kept)
        for columns, name in self._columns_by_output(outputs):
            columns[name][:, list(retired)] = -torch.inf

    def _columns_by_output(self, outputs: int) -> list[tuple[Tensors, str]]:
        tables = [self.slot_columns, *(own for _, own in self.stored_columns.tasks.values())]
        return [
            (own, name)
            for own in tables
            for name, x in own.items()
            if x.shape[1:] == (outputs,) and x.is_floating_point()
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            "states": {key: x for key, x in self.states.items() if key not in self.readouts},
            "fitted": self.fitted,
        }

    def constants(self) -> dict[str, Any]:
        """The rest of the state, which changes only when a task is planned or stored, or ends."""
        network = self.teacher.network if self.teacher else None
        return {
            "stored_columns": self.stored_columns.tasks,
            "readout_states": {key: state for key, state in self.states.items() if key in self.readouts},
            "slot_columns": self.slot_columns,
            "task_columns": self.task_columns.tasks,
            "held_out": self.held_out,
            "teacher": self._teacher_weights if network is None else network.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], constants: dict[str, Any]) -> None:
        self.states = defaultdict(dict, state["states"] | constants.get("readout_states", {}))
        self.fitted = state["fitted"]
        self.stored_columns = Columns(constants["stored_columns"])
        self.slot_columns = constants.get("slot_columns", {})
        self.task_columns = Columns(constants["task_columns"])
        self.held_out = constants.get("held_out", {})
        self.teacher, self._teacher_weights = None, constants["teacher"]


def _listed(given: P | Sequence[P]) -> list[P]:
    return [given] if isinstance(given, Part) else list(given)


def _module_name(key: str) -> str:
    return key.replace(".", " ")


def _layers_of(part: Part) -> Sequence[str]:
    require(not isinstance(part.needs_layers, str), f"{type(part).__name__}.needs_layers must be a list of names")
    return part.needs_layers


def _check_updates(updates: list[Update]) -> None:
    hooks = ["gradient", "after_step", "evaluation_weights", "before_task", "on_store", "after_task"]
    hooks += ["build", "hold_out", "change_batch"]
    for update in updates:
        acts = any(defines(update, hook) for hook in hooks)
        require(acts, f"the update {type(update).__name__} does nothing: define one of {', '.join(hooks)}")


def _check_objectives(objectives: list[Objective], others: Combination) -> None:
    strategy = others.strategy
    for objective in objectives:
        if objective.needs_replay:
            problem = f"{type(objective).__name__} is for replayed samples, and {type(strategy).__name__}"
            remedy = "choose another model.objective, such as CrossEntropy"
            require(strategy.replays, f"{problem} replays none: {remedy}")
            require(strategy.learns_in_turn, f"{problem} replays none beside new ones: {remedy}")
    whole = [type(objective).__name__ for objective in objectives if objective.has_cross_entropy]
    require(len(whole) < 2, f"{' and '.join(whole)} each hold a cross-entropy, which would count twice: keep one")
