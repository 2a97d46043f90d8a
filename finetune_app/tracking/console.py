"""A run on the console: its events as lines, its progress, and tables of its results."""

import math
import shlex
import time
from datetime import timedelta
from typing import Any

from finetune_app.core import terminal
from finetune_app.core.run_folder import Event, RunFolder
from finetune_app.tracking.wording import (
    SCORE_HEADER,
    UPDATE_HEADER,
    describe_setup,
    distillation_rows,
    metric_text,
    metric_title,
    score_rows,
    score_warnings,
    shipped_text,
    split_title,
    stages_text,
    update_rows,
    update_sentences,
)

# Without a terminal, progress comes as lines, which should not flood a log.
_SECONDS_BETWEEN_PROGRESS_LINES = 10
# A phase's first few validations are always shown, and so is its last.
_VALIDATIONS_ALWAYS_SHOWN = 5
_SECONDS_BETWEEN_VALIDATION_LINES = 10
# What every fold would repeat.
_EVENTS_HIDDEN_IN_FOLDS = ("note", "audit", "validation", "decision")


class ConsoleSink:
    """Shows a run's events as they happen, and its results at the end."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._bar = terminal.progress_bar()
        self._bar_task = self._bar.add_task("")
        self._last_progress_time = -math.inf
        self._last_validation_time = -math.inf
        self._validations_in_phase = 0
        self._held_back: str | None = None  # the latest validation, if it was not shown

    def show(self, event: Event) -> None:
        if event["event"] == "train":
            self._show_progress(event)
            return
        if event["event"] == "phase":
            self._stop_bar()  # filling the trunk cache shows a bar of its own
            self._validations_in_phase = 0
        line = _event_line(event)
        if event["event"] == "validation":
            self._show_validation(line)
        elif line is not None:
            self._show_held_back()
            terminal.say(line)
        elif event["event"] == "end":
            self._show_held_back()

    def close(self, summary: dict[str, Any]) -> None:
        self._stop_bar()
        if summary["status"] != "finished":
            return
        _show_phases(summary)
        _show_scores(summary)
        if self._folder.report.exists():
            terminal.say(f"The report, with what to do next, is {self._folder.report}")
        terminal.say(shipped_text(summary))
        model = shlex.quote(str(self._folder.model))
        terminal.say(f"To use it, run: finetune-app predict {model} PHOTOS")

    def _show_validation(self, line: str | None) -> None:
        self._held_back = line
        self._validations_in_phase += 1
        is_due = time.monotonic() - self._last_validation_time >= _SECONDS_BETWEEN_VALIDATION_LINES
        if is_due or self._validations_in_phase <= _VALIDATIONS_ALWAYS_SHOWN:
            self._last_validation_time = time.monotonic()
            self._show_held_back()

    def _show_held_back(self) -> None:
        if self._held_back:
            terminal.say(self._held_back)
        self._held_back = None

    def _show_progress(self, event: Event) -> None:
        step = event["step"]
        total = step + event["steps_left"]
        speed = f"{event['images_per_second']:,.0f} images a second"
        status = f"training loss {event['loss']:.3f}, {speed}"
        if not self._bar.disable:
            self._bar.start()
            description = terminal.printable(f"{event['phase_name']}: {status}")
            self._bar.update(self._bar_task, description=description, completed=step, total=total)
        elif time.monotonic() - self._last_progress_time >= _SECONDS_BETWEEN_PROGRESS_LINES:
            self._last_progress_time = time.monotonic()
            time_left = timedelta(seconds=round(event["steps_left"] * event["seconds_per_step"]))
            terminal.say(f"Step {step:,} of up to {total:,}: {status}, about {time_left} left.")

    def _stop_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


class FoldConsoleSink(ConsoleSink):
    """Shows only a fold's progress and its score."""

    def __init__(self, folder: RunFolder, title: str) -> None:
        super().__init__(folder)
        self._title = title

    def show(self, event: Event) -> None:
        if event["event"] == "start":
            terminal.say(f"{self._title} starts.")
        elif event["event"] == "resume":
            terminal.say(f"{self._title} resumes at step {event['step']}.")
        elif event["event"] not in _EVENTS_HIDDEN_IN_FOLDS:
            super().show(event)

    def close(self, summary: dict[str, Any]) -> None:
        self._stop_bar()
        if scores := summary["validation"]:
            score = _named_score(summary["select"], scores)
            terminal.say(f"{self._title}: {score} on its {scores['samples']:,} images.")


def _event_line(event: Event) -> str | None:
    match event["event"]:
        case "start":
            return f"Training on {_device_and_setup(event)}."
        case "resume":
            return f"Resuming at step {event['step']} on {_device_and_setup(event)}."
        case "phase":
            return (
                f"Phase {event['index']} ({event['name']}) trains "
                f"{event['trainable_parameters']:,} parameters: {stages_text(event['stages'])}."
            )
        case "validation":
            scores = _named_score(event["select"], event)
            if event["select"] != "loss":
                scores += f", {_named_score('loss', event)}"
            return f"Step {event['step']:,}: validation {scores}."
        case "skipped":
            return f"Step {event['step']:,} was skipped: {event['reason']}."
        case "audit":
            if event["passed"]:
                return (
                    "The thaw audit passed: what this phase trains has changed, and nothing else."
                )
            return f"The thaw audit {event['verdict']}"
        case "note" | "decision":
            return str(event["message"])
        case "warning":
            return f"Warning: {event['message']}"
    return None


def _device_and_setup(event: Event) -> str:
    setup = describe_setup(event["engine"], event["world_size"], event["precision"])
    return f"{event['device'].upper()}: {setup}"


def _named_score(metric: str, scores: dict[str, Any]) -> str:
    return f"{metric_title(metric)} {metric_text(metric, scores[metric])}"


def _show_phases(summary: dict[str, Any]) -> None:
    metric = summary["select"]
    # A model from all folds is never validated.
    has_scores = summary["validation"] and "cross_validation" not in summary
    header = ["Phase", "Trained", "Parameters", "Steps", "Seconds"]
    if has_scores:
        header.append(f"Last validation {metric_title(metric)}")
    rows = []
    for index, phase in enumerate(summary["phases"]):
        row = [
            f"{index} ({phase['name']})",
            stages_text(phase["stages"]),
            f"{phase['trainable_parameters']:,}",
            phase["steps"],
            f"{phase['seconds']:.1f}",
        ]
        if has_scores:
            row.append(metric_text(metric, phase["score"]))
        rows.append(row)
    terminal.show_table(header, rows)


def _show_scores(summary: dict[str, Any]) -> None:
    rows = []
    warnings = []
    for split in ("validation", "test"):
        if scores := summary[split]:
            title = split_title(split, summary)
            rows += score_rows(title, scores)
            warnings = score_warnings(title, scores)  # the test split's, if there is one
    if rows:
        terminal.show_table(SCORE_HEADER, rows)
    if "distillation" in summary:
        terminal.show_table(["", "Teacher", "Student"], distillation_rows(summary))
    if "update" in summary:
        if rows:
            terminal.show_table(UPDATE_HEADER, update_rows(summary))
        warnings = update_sentences(summary) + warnings
    for warning in warnings:
        terminal.say(warning)
