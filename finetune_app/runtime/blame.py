"""Turn a library's error about the user's input into one message."""

from collections.abc import Iterator
from contextlib import contextmanager

from finetune_app.runtime.errors import UserError, first_line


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
