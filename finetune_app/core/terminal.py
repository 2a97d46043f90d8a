"""Show why a launch failed, as the last thing on the screen."""

import json
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from finetune_app.core.secrets import hidden_in_text

# Terminal output in which class and file names stay text: no markup, no control codes.


_PIPE_WIDTH = 200


class _Expendable:
    """A stream whose reader may go away, as after `| head`, without ending the run."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            # Other writers, and Python's own flush at exit, would meet the same error.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def console(stderr: bool = False) -> Console:
    screen = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    screen.file = cast(IO[str], _Expendable(screen.file))
    if not screen.is_terminal:
        screen.width = _PIPE_WIDTH
    return screen


def printable(text: object) -> str:
    shown = hidden_in_text(str(text))
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in shown)


def say(text: str, stderr: bool = False) -> None:
    console(stderr).print(printable(text), soft_wrap=True)


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table)


def progress_bar(enabled: bool = True) -> Progress:
    """A bar on standard error that shows only on a terminal."""
    screen = console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TimeRemainingColumn(),
        console=screen,
        transient=True,
        redirect_stdout=console().is_terminal,
        disable=not (enabled and screen.is_terminal),
    )


# Show why a launch failed, as the last thing on the screen.


def show_failure(message: str) -> None:
    """Under torchrun, the message goes into the block that torchrun prints when a rank fails.

    A rank cannot turn that block off, but it can fill it through torchrun's error file.
    """
    text, handed_over = f"Error: {message}", False
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # torchrun prints the earliest failure last, and counts in whole seconds.
        details = {"timestamp": str(int(time.time()) - 1)}
        record = {"message": {"message": f"\n{printable(text)}", "extraInfo": details}}
        with suppress(OSError):
            Path(error_file).write_text(json.dumps(record))
            handed_over = _block_will_follow()
    if not handed_over:
        say(text, stderr=True)


def _block_will_follow() -> bool:
    """A restart prints no block, and with several nodes this one's torchrun may be ended first."""
    restarts, allowed = (
        os.environ.get(f"TORCHELASTIC_{n}") for n in ("RESTART_COUNT", "MAX_RESTARTS")
    )
    return restarts == allowed and os.environ.get("GROUP_WORLD_SIZE") == "1"
