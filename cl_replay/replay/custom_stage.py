"""A stage that has training settings of its own."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from cl_replay.errors import require, require_choice
from cl_replay.replay.recipe import Recipe
from cl_replay.settings.description import describe


class CustomStage(list[int]):
    """A stage's list of tasks, together with settings that apply to this stage only.

    Use it in a `Plan` wherever you would put a plain list of tasks.

    Args:
        tasks: The tasks whose data is trained together.
        recipe: Settings that replace those of the run's learning or review recipe, such as `{"epochs": 2}`.
        span: The part of the recipe's epochs to train, as two fractions from 0 to 1. A stage that starts later than
            0 continues the schedule from that point, with the optimizer's state from the stage that ended there.
        objective: The loss to use in place of the run's. The strategy's `objectives()` must list it.
        reason: Why the stage was chosen. It is recorded in the results.

    Example:
        ```python
        from cl_replay import CustomStage, Plan

        plan = Plan([[2], CustomStage([0, 1], recipe={"epochs": 2, "lr": 0.01})])
        ```
    """

    def __init__(
        self,
        tasks: Iterable[int],
        recipe: Mapping[str, Any] | None = None,
        span: tuple[float, float] | None = None,
        objective: Any = None,
        reason: str = "",
    ) -> None:
        super().__init__(tasks)
        require(isinstance(recipe, Mapping | None), "a stage's recipe is a dict of changes, such as {'epochs': 2}")
        for name in recipe or ():
            require_choice("a stage's recipe", name, [each.name for each in fields(Recipe)])
        require(not span or 0 <= span[0] < span[1] <= 1, f"a stage's span must rise within 0 to 1, not {span}")
        given = {"recipe": recipe, "span": span, "objective": objective, "reason": reason}
        self.settings: dict[str, Any] = describe({name: value for name, value in given.items() if value})
        """The arguments that were given, as plain data that a checkpoint can hold."""


def settings_of(stage: list[int]) -> dict[str, Any]:
    """Returns a `CustomStage`'s settings, or an empty dict for a plain list of tasks."""
    return getattr(stage, "settings", {})


def with_settings(tasks: list[int], settings: dict[str, Any]) -> list[int]:
    """Builds a stage from its tasks and the result of `settings_of`."""
    if not settings:
        return tasks
    stage = CustomStage(tasks)
    stage.settings = settings
    return stage
