"""A fold on the console: its progress and its score, without what every fold would repeat."""

import math
import shlex
import time
from datetime import timedelta
from typing import Any

from finetune_app.core import terminal
from finetune_app.core.run_folder import Event, RunFolder
from finetune_app.tracking.wording import (
    metric_text,
    metric_title,
    score_rows,
    score_warnings,
    side_by_side,
    split_title,
    stages_text,
)

# A progress bar on a terminal, plain lines elsewhere, and the closing table.


_SECONDS_BETWEEN_LINES = 5

_LINES = {
    "start": "Training on {world_size} x {device} with {engine} in {precision}.",
    "resume": "Resuming at step {step} on {world_size} x {device} with {engine} in {precision}.",
    "phase": "Phase {index}, {name}: training {stage_list} ({trainable_parameters:,} parameters).",
    "note": "{message}",
    "warning": "Warning: {message}",
    "skipped": "Step {step} skipped: {reason}.",
    "audit": "Thaw audit: {verdict}",
    "decision": "{message}",
}


class ConsoleSink:
    """Shows a run's events as they happen, and its results at the end."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._bar = terminal.progress_bar()
        self._task = self._bar.add_task("")
        self._last_line = -math.inf

    def show(self, event: Event) -> None:
        if event["event"] == "train":
            self._advance(event)
            return
        if event["event"] == "phase":
            self._pause()  # filling the trunk cache shows a bar of its own
        if event["event"] == "validation":
            shown = dict.fromkeys([event["select"], "loss"])
            scores = (f"{metric_title(name)} {metric_text(name, event[name])}" for name in shown)
            terminal.say(f"Step {event['step']}: validation {', '.join(scores)}")
        elif line := _LINES.get(event["event"]):
            terminal.say(line.format(**event, stage_list=stages_text(event.get("stages", ()))))

    def _pause(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _advance(self, event: Event) -> None:
        status = (
            f"{event['phase_name']}  loss {event['loss']:.3f}  "
            f"{event['images_per_second']:,.0f} images/s"
        )
        total = event["step"] + event["steps_left"]
        if not self._bar.disable:
            self._bar.start()
            description = terminal.printable(status)
            self._bar.update(
                self._task, description=description, completed=event["step"], total=total
            )
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            left = timedelta(seconds=round(event["steps_left"] * event["seconds_per_step"]))
            terminal.say(f"Step {event['step']}/{total}  {status}  {left} left at this pace")

    def close(self, summary: dict[str, Any]) -> None:
        self._pause()
        if summary["status"] != "finished":
            return
        select = summary["select"]
        title = metric_title(select)
        header = ["Phase", "Trained", "Parameters", "Steps", "Seconds"]
        if "cross_validation" not in summary:  # a model from all folds is never validated
            header.append(title[0].upper() + title[1:])
        rows = [
            [
                phase["name"],
                stages_text(phase["stages"]),
                f"{phase['trainable_parameters']:,}",
                phase["steps"],
                f"{phase['seconds']:.1f}",
                metric_text(select, phase["score"]),
            ]
            for phase in summary["phases"]
        ]
        terminal.show_table(header, [row[: len(header)] for row in rows])
        splits = [
            (split_title(split, summary), summary[split] or {}) for split in ("validation", "test")
        ]
        terminal.show_table(
            ["Images", "Metric", "Score", "95% interval", "Guessing"],
            [row for split in splits for row in score_rows(*split)],
        )
        if "distillation" in summary:
            terminal.show_table(["", "Teacher", "Student"], side_by_side(summary))
        for split in splits:
            for line in score_warnings(*split):
                terminal.say(line)
        terminal.say(f"Best model: {self._folder.model}")
        if self._folder.report.exists():
            terminal.say(f"Report: {self._folder.report}")
        model = shlex.quote(str(self._folder.model))
        terminal.say(f"Next: finetune-app predict {model} PHOTOS --output predictions.csv")


# A fold on the console: its progress and its score, without what every fold would repeat.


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
