"""A fold on the console: its progress and its score, without what every fold would repeat."""

from typing import Any

from finetune_app.runtime import terminal
from finetune_app.runtime.run_folder import Event, RunFolder
from finetune_app.tracking.console import ConsoleSink
from finetune_app.tracking.wording import metric_text, metric_title


class FoldConsoleSink(ConsoleSink):
    def __init__(self, folder: RunFolder, title: str) -> None:
        super().__init__(folder)
        self._title = title

    def show(self, event: Event) -> None:
        if event["event"] == "start":
            terminal.say(f"{self._title}.")
        elif event["event"] == "resume":
            terminal.say(f"{self._title}, resuming at step {event['step']}.")
        elif event["event"] not in ("note", "audit", "validation", "decision"):
            super().show(event)

    def close(self, summary: dict[str, Any]) -> None:
        self._pause()
        if scores := summary["validation"]:
            metric = summary["select"]
            score = f"{metric_title(metric)} {metric_text(metric, scores[metric])}"
            terminal.say(f"{self._title}: {score} on its {scores['samples']:,} images.")
