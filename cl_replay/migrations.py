"""Brings what earlier releases stored up to today's formats. No other code knows that those formats existed."""

from typing import Any

Stored = dict[str, Any]


def loop_state(state: Stored) -> Stored:
    """Formats 1 and 2 name no `method`, which is then None, and hold no scorecard's `matrices`."""
    if state["format"] == 1:
        state = {**state, "task": len(state["samples"]), "initial_weights": {}, "class_numbers": {}}
    may_repeat = len(state["plans"]) > state["task"]
    return {"method": None, "matrices": None, "other_scores": {}, "may_repeat": may_repeat, **state}


def trainer_state(state: Stored) -> Stored:
    """The `state.pt` of `fit_tasks` and `train_tasks`, whose digests of code were once made from bytecode."""
    return state | {
        "call": {name: "unknown" if str(x).startswith("code-") else x for name, x in state["call"].items()}
    }
