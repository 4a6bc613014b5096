"""How a stage is optimised: its settings, the mixing of its batches, and our own optimizer."""

from cl_replay.replay.recipe.settings import Recipe, ReviewRecipe, step_schedule

__all__ = ["Recipe", "ReviewRecipe", "step_schedule"]
