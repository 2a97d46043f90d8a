"""Number each event, append it to events.jsonl and hand it on."""

import os
import time
from collections.abc import Sequence
from typing import Any, Protocol

from finetune_app.core.files import to_json
from finetune_app.core.run_folder import Event, RunFolder


class Sink(Protocol):
    def show(self, event: Event) -> None: ...

    def close(self, summary: dict[str, Any]) -> None: ...


class Recorder:
    """Ranks other than 0 have one without a folder or sinks, which records nothing."""

    def __init__(self, folder: RunFolder | None = None, sinks: Sequence[Sink] = ()) -> None:
        self._path, self._sinks = folder and folder.events, sinks
        self.count = self._size = 0
        if self._path:
            self._path.touch()
            content = self._path.read_bytes()
            self.count, self._size = content.count(b"\n"), content.rfind(b"\n") + 1
            os.truncate(self._path, self._size)

    def record(self, kind: str, step: int, keep: bool = True, **fields: Any) -> None:
        """An event that is not kept has no number, and only moves the progress bar."""
        event = {"event": kind, "step": step, "time": time.time(), **fields}
        if keep and self._path:
            event["number"] = self.count
            line = f"{to_json(event)}\n".encode()
            try:
                with self._path.open("ab") as file:
                    file.write(line)
            except OSError:
                os.truncate(self._path, self._size)  # a full disk leaves no half line
                raise
            self.count, self._size = self.count + 1, self._size + len(line)
        for sink in self._sinks:
            sink.show(event)

    def close(self, summary: dict[str, Any]) -> None:
        for sink in self._sinks:
            sink.close(summary)
