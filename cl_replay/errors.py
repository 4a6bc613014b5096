"""The error for anything that a user can mend."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad settings or data. The command line prints it as one line, with no traceback."""


class DivergedError(UsageError):
    """The loss, the weights or the scores have turned NaN or infinite."""

    EXIT_CODE = 4


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_choice(field: str, value: object, choices: Iterable[str]) -> None:
    known = list(choices)
    if value not in known:
        close = difflib.get_close_matches(str(value).lower(), known, n=1)
        shown = map(repr, known) if any("," in name for name in known) else known
        hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(shown)}"
        raise UsageError(f"{field}: {value!r} is unknown; {hint}")


def require_tasks(field: str, tasks: Iterable[int], num_tasks: int) -> None:
    for task in tasks:
        require(0 <= task < num_tasks, f"{field} names task {task}, but tasks run from 0 to {num_tasks - 1}")


def listed(names: Iterable[object], most: int = 8) -> str:
    """For a message, which must stay short whatever the data holds."""
    texts = [str(name) for name in names]
    shown = ", ".join(text if len(text) <= 40 else f"{text[:37]}..." for text in texts[:most])
    return f"{shown} and {len(texts) - most:,} more" if len(texts) > most else shown or "nothing"
