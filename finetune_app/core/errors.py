"""Turn a library's error about the user's input into one message."""

import errno
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from finetune_app.core.secrets import hidden_in_text

# The failures that end in one short message instead of a traceback.


class UserError(ValueError):
    """A mistake in the command, the config or the data. The message says what to change."""


class TrainingError(RuntimeError):
    """Training cannot go on. All ranks raise it together."""


class Interrupted(Exception):
    """A signal asked the run to stop. All ranks raise it together."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a mistyped one."""
    return f"Nearest: {', '.join(get_close_matches(word, list(known), n=3, cutoff=0))}."


def listing(items: Iterable[str], limit: int = 10) -> str:
    """Indented lines to append to a message, cut short when there are many."""
    lines = list(items)
    if len(lines) > limit:
        lines[limit:] = [f"... and {len(lines) - limit} more"]
    return "".join(f"\n  {line}" for line in lines)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def explain(error: BaseException) -> str:
    """One message for a cause that the user can mend, and a traceback for anything else."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        where = f"of {error.filename}" if error.filename else "of cache.dir or of the output"
        return f"The disk {where} is full. Free some space, or choose a folder on another disk."
    is_mendable = isinstance(error, UserError | TrainingError | OSError)
    return hidden_in_text(str(error) if is_mendable else "".join(traceback.format_exception(error)))


# Turn a library's error about the user's input into one message.


@contextmanager
def as_user_error(
    problem: str, *kinds: type[Exception], advice: str = "", unless: tuple[type, ...] = ()
) -> Iterator[None]:
    """An error of these kinds becomes `problem: its reason`, with the advice below."""
    try:
        yield
    except kinds as error:
        if isinstance(error, (UserError, *unless)):
            raise
        reason = first_line(error)
        if reason.endswith(":"):  # a heading, as over torch's list of weights that do not fit
            reason = " ".join(str(error).split())[:300]
        raise UserError(f"{problem}: {reason}\n{advice}".strip()) from error
