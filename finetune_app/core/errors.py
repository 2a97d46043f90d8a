"""The failures that end in one short message instead of a traceback, and parts of such messages."""

import errno
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import SupportsInt

from finetune_app.core.secrets import hidden_in_text

_MAX_REASON_CHARACTERS = 300


class UserError(ValueError):
    """A mistake in the command, the config or the data. The message says what to change."""


class TrainingError(RuntimeError):
    """Training cannot go on. All ranks raise it together."""


class Interrupted(Exception):
    """A signal asked the run to stop. All ranks raise it together."""


def explain(error: BaseException) -> str:
    """One message for a cause that the user can fix, and a traceback for anything else."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        place = error.filename or "cache.dir or of the output"
        return f"The disk of {place} is full. Free some space, or choose a folder on another disk."
    if isinstance(error, UserError | TrainingError | OSError):
        return hidden_in_text(str(error))
    return hidden_in_text("".join(traceback.format_exception(error)))


@contextmanager
def as_user_error(
    problem: str, *kinds: type[Exception], advice: str = "", unless: tuple[type, ...] = ()
) -> Iterator[None]:
    """Turn a library's error of these kinds into `problem: its reason`, with the advice below."""
    try:
        yield
    except kinds as error:
        if isinstance(error, (UserError, *unless)):
            raise
        reason = first_line(error)
        if reason.endswith(":"):  # a heading, as over torch's list of weights that do not fit
            reason = " ".join(str(error).split())[:_MAX_REASON_CHARACTERS]
        raise UserError(f"{problem}: {reason}\n{advice}".strip()) from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def suggestion(word: str, names: Iterable[str]) -> str:
    """A sentence that offers the names nearest to a mistyped one."""
    nearest = get_close_matches(word, list(names), n=3, cutoff=0)
    return f"Nearest: {', '.join(nearest)}."


def counted(count: SupportsInt, noun: str, verb: str = "") -> str:
    """Such as "1 image has" or "1,200 images have". `verb` is given in the plural."""
    if int(count) == 1:
        singular_verb = {"": "", "are": "is", "have": "has"}.get(verb, f"{verb}s")
        return f"1 {noun} {singular_verb}".rstrip()
    ending = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{int(count):,} {noun}{ending} {verb}".rstrip()


def listing(items: Iterable[str], limit: int = 10) -> str:
    """Indented lines to append to a message, cut short when there are many."""
    lines = list(items)
    if len(lines) > limit:
        lines = [*lines[:limit], f"... and {len(lines) - limit} more"]
    return "".join(f"\n  {line}" for line in lines)
