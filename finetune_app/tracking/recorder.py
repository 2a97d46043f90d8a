"""Number each event, append it to events.jsonl, and pass it to the console and W&B."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from finetune_app.core.files import to_json
from finetune_app.core.run_folder import Event, RunFolder


class Sink(Protocol):
    def show(self, event: Event) -> None: ...

    def close(self, summary: dict[str, Any]) -> None: ...


class Recorder:
    """Ranks other than 0 have one without a folder or sinks, which records nothing."""

    def __init__(self, folder: RunFolder | None = None, sinks: Sequence[Sink] = ()) -> None:
        self._path = folder.events if folder else None
        self._sinks = sinks
        self.count = 0  # events in the file
        self._size = 0  # bytes in its whole lines
        if self._path:
            self._path.touch()
            content = self._path.read_bytes()
            self.count = content.count(b"\n")
            self._size = content.rfind(b"\n") + 1
            os.truncate(self._path, self._size)  # a kill can cut the last line short

    def record(self, kind: str, step: int, keep: bool = True, **fields: Any) -> None:
        """An event that is not kept has no number, and only moves the progress bar."""
        event = {"event": kind, "step": step, "time": time.time(), **fields}
        if keep and self._path:
            event["number"] = self.count
            self._append(self._path, event)
        for sink in self._sinks:
            sink.show(event)

    def close(self, summary: dict[str, Any]) -> None:
        for sink in self._sinks:
            sink.close(summary)

    def _append(self, path: Path, event: Event) -> None:
        line = f"{to_json(event)}\n".encode()
        try:
            with path.open("ab") as file:
                file.write(line)
        except OSError:
            os.truncate(path, self._size)  # so that a full disk leaves no half line
            raise
        self.count += 1
        self._size += len(line)
