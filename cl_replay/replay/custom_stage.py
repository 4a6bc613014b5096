"""A stage that is not trained as the run's settings say."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from cl_replay.errors import require, require_choice
from cl_replay.replay.recipe import Recipe
from cl_replay.settings.description import describe


class CustomStage(list[int]):
    """A stage's list of tasks, with settings of its own.

    Args:
        tasks: Those whose data is trained together.
        recipe: Settings that replace those of the run's learning or review recipe, such as `{"epochs": 2}`.
        span: The part of the recipe's epochs to train, from 0 to 1. A stage that starts later than 0 goes on with
            the schedule from there, and with the optimizer's state from the stage that ended there.
        objective: The whole loss, in place of the run's. It must be one of the strategy's `objectives()`.
        reason: Why the stage was chosen, for the results.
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
        """As plain data."""


def settings_of(stage: list[int]) -> dict[str, Any]:
    return getattr(stage, "settings", {})


def with_settings(tasks: list[int], settings: dict[str, Any]) -> list[int]:
    if not settings:
        return tasks
    stage = CustomStage(tasks)
    stage.settings = settings
    return stage
