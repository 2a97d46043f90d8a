"""Terminal output. Class and file names stay text in it: no markup, control codes or secrets."""

import json
import os
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any, cast

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from finetune_app.core.secrets import hidden_in_text

# For a pipe or a log file, where rich would fold tables at 80 columns.
_PIPE_WIDTH = 200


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


def show_failure(message: str) -> None:
    """Show why a launch failed, as the last thing on the screen."""
    text = f"Error: {message}"
    if not _hand_to_torchrun(text):
        say(text, stderr=True)


def printable(text: object) -> str:
    """The text with its secrets hidden and its control characters escaped."""
    characters = []
    for character in hidden_in_text(str(text)):
        if character.isprintable() or character == "\n":
            characters.append(character)
        else:
            characters.append(character.encode("unicode_escape").decode())
    return "".join(characters)


def console(stderr: bool = False) -> Console:
    screen = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not screen.is_terminal:
        screen.width = _PIPE_WIDTH
    # While a progress bar shows, these are its proxies, which print above it.
    screen.file = cast(IO[str], _BreakableStream(sys.stderr if stderr else sys.stdout))
    return screen


class _BreakableStream:
    """A stream whose reader may go away, as after `| head`, without ending the run."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        if name == "rich_proxied_file":  # rich would write to that, and into the bar's line
            raise AttributeError(name)
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            # Other writers, and Python's own flush at exit, would meet the same error.
            with open(os.devnull, "w") as devnull:
                os.dup2(devnull.fileno(), self._stream.fileno())


def _hand_to_torchrun(text: str) -> bool:
    """Put the text into the block that torchrun prints when a rank fails. Returns whether it will.

    A rank cannot turn that block off, but it can fill it through torchrun's error file.
    """
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not error_file:
        return False
    # torchrun prints the earliest failure last, and counts in whole seconds.
    details = {"timestamp": str(int(time.time()) - 1)}
    record = {"message": {"message": f"\n{printable(text)}", "extraInfo": details}}
    try:
        Path(error_file).write_text(json.dumps(record))
    except OSError:
        return False
    # A restart prints no block, and with several nodes this one's torchrun may be ended first.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    max_restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS")
    return restarts == max_restarts and os.environ.get("GROUP_WORLD_SIZE") == "1"
