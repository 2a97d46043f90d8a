"""What sets several runs apart: their settings, their scores and the images behind those."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from finetune_app.core.config import flatten
from finetune_app.core.files import read_record
from finetune_app.core.migrate import read_configs
from finetune_app.core.run_folder import Event, RunFolder
from finetune_app.data.fingerprint import split_digest
from finetune_app.data.samples import TEST, VALIDATION
from finetune_app.tasks.registry import task_type
from finetune_app.tasks.task import Scores
from finetune_app.tracking.wording import metric_text, metric_title, split_title

# What a report shows of one run, which may still be going or have been killed.


# What a run of format 1 has in place of the summary's own list.
_FORMER_METRICS = ["accuracy", "balanced_accuracy"]


@dataclass(frozen=True)
class RunView:
    """The records in one run folder. Those that it lacks are empty."""

    folder: RunFolder
    summary: dict[str, Any]
    history: list[Event]
    mistakes: list[dict[str, Any]]
    review: dict[str, Any]
    mistakes_split: str

    @classmethod
    def read(cls, folder: RunFolder) -> "RunView":
        folder.require_run()
        read_record(folder.identity)  # refuses a newer format
        summary, mistakes, review = map(_optional, (folder.summary, folder.mistakes, folder.review))
        found, split = mistakes.get("mistakes", []), mistakes.get("split", "validation")
        return cls(folder, summary, folder.history(), found, review, split)

    @property
    def name(self) -> str:
        return str(self.folder.path)

    @property
    def split(self) -> str:
        """The one that the report shows: the run made no choice on the test images."""
        return "test" if self.summary.get("test") else self.title_of("validation")

    def title_of(self, split: str) -> str:
        return split_title(split, self.summary)

    @property
    def scores(self) -> dict[str, Any]:
        return dict(self.summary.get("test") or self.summary.get("validation") or {})

    @property
    def kept_step(self) -> int | None:
        return (self.summary.get("validation") or {}).get("step")

    @property
    def task(self) -> str:
        return str(self.summary.get("task", "single_label"))

    @property
    def select(self) -> str:
        """The metric that picks the best model."""
        records = [self.summary, *self.events("validation")]
        return next((record["select"] for record in records if "select" in record), "accuracy")

    @property
    def metrics(self) -> list[str]:
        """Those of the task, with the one that picks the best model first."""
        known = self.summary.get("metrics", _FORMER_METRICS if self.summary else [self.select])
        return sorted(known, key=lambda metric: metric != self.select)

    def events(self, kind: str) -> list[Event]:
        return [event for event in self.history if event["event"] == kind]

    def fold_validations(self) -> list[list[Event]]:
        histories = (fold.history() for fold in self.folder.begun_folds())
        return [[event for event in own if event["event"] == "validation"] for own in histories]

    def _measurements(self) -> list[Event]:
        """A model that learns from all folds has no validations, but still says how it moved."""
        return self.events("validation") or self.events("drift")

    def messages(self, kind: str) -> list[str]:
        return list(dict.fromkeys(event["message"] for event in self.events(kind)))

    def phases(self) -> list[dict[str, Any]]:
        """Each phase's opening event, with its last step, its audit and its last validation."""
        openings = self.events("phase")
        ends = [event["step"] for event in openings[1:] + self.history[-1:]]
        audits = {event["phase"]: event for event in self.events("audit")}
        validations = {event["phase"]: event for event in self._measurements()}
        return [
            opening | {"end": end, "audit": audits.get(i), "validation": validations.get(i)}
            for i, (opening, end) in enumerate(zip(openings, ends, strict=False))
        ]

    def timeline(self) -> dict[str, list[dict[str, Any]]]:
        """From the head down, what each stage did in each phase."""
        measured = [name for event in self._measurements()[:1] for name in event["moved"]]
        phases, stages = self.phases(), dict.fromkeys(["head", *reversed(measured)])
        return {stage: [_stage_in(phase, stage) for phase in phases] for stage in stages}

    def decisions(self) -> list[Event]:
        """Each with the `columns` of its evidence, which not every candidate needs to have."""
        return [
            event
            | {"columns": list(dict.fromkeys(key for row in event["evidence"] for key in row))}
            for event in self.events("decision")
        ]


def _optional(path: Path) -> dict[str, Any]:
    return read_record(path) if path.exists() else {}


def _stage_in(phase: dict[str, Any], stage: str) -> dict[str, Any]:
    # A phase lists a stage as "NAME", or as "NAME (which of it)".
    listed = [name for name in phase["stages"] if name == stage or name.startswith(f"{stage} (")]
    which = listed[0].removeprefix(stage).strip(" ()") if listed else ""
    words = {"": "", "part": "partly trained"}.get(which, which) if listed else "frozen"
    # A new head starts as noise, so its distance from there says nothing.
    moved = (phase["validation"] or {}).get("moved", {}).get(stage) if stage != "head" else None
    figure = f"{moved:.2%}" if moved or (listed and moved is not None) else ""
    return {"trained": bool(listed), "text": f"{words} {figure}".strip() or "trained"}


# What sets several runs apart: their settings, their scores and the images behind those.


_MOST_NAMED = 5


def all_metrics(runs: Sequence[RunView]) -> list[str]:
    return list(dict.fromkeys(metric for run in runs for metric in run.metrics))


def score_columns(runs: Sequence[RunView]) -> list[tuple[str, str]]:
    """Each validation metric, and on a test split the first of them."""
    metrics, has_test = all_metrics(runs), any(run.summary.get(TEST) for run in runs)
    return [(VALIDATION, metric) for metric in metrics] + [(TEST, metrics[0])] * has_test


def differing_settings(runs: Sequence[RunView], as_typed: bool = False) -> dict[str, list[Any]]:
    """Each run's value, for the keys on which they do not all agree."""
    stored = [read_configs(run.folder) if run.folder.config.exists() else None for run in runs]
    configs = [flatten(asdict(c.request if as_typed else c.plan)) if c else {} for c in stored]
    keys = dict.fromkeys(key for config in configs for key in config if key != "run.dir")
    values = {key: [config.get(key) for config in configs] for key in keys}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}


def titles(runs: Sequence[RunView]) -> list[str]:
    """Each run's folder with the settings that set it apart, the most telling first."""
    columns = [
        [f"{key}={f'{value:.3g}' if isinstance(value, float) else value}" for value in values]
        for key, values in differing_settings(runs, as_typed=True).items()
        if not key.startswith("tracker.")
    ]
    columns.sort(key=lambda texts: (-len(set(texts)), max(map(len, texts))))
    names = [run.folder.path.name for run in runs]
    names = names if len(set(names)) == len(runs) else [run.name[-30:] for run in runs]
    return [
        f"{name}: {' '.join(texts[at] for texts in columns)}".removesuffix(": ")
        for at, name in enumerate(names)
    ]


def verdict(runs: Sequence[RunView]) -> str:
    """The best run by its validation score, and the runs that it does not surely beat."""
    scored = [run for run in runs if run.summary.get(VALIDATION)]
    if len(scored) < 2 or len({run.task for run in scored}) > 1:
        return ""
    # Runs that chose by different metrics still share the task's first.
    task = task_type(scored[0].task)
    metric = scored[0].select if len({run.select for run in scored}) == 1 else task.metrics[0]
    sign = -1 if task.is_error(metric) else 1
    scored = [run for run in scored if isinstance(run.summary[VALIDATION].get(metric), int | float)]
    if len(scored) < 2:
        return ""
    best, *others = sorted(scored, key=lambda run: -sign * run.summary[VALIDATION][metric])
    first, second = (metric_text(metric, r.summary[VALIDATION][metric]) for r in (best, others[0]))
    opening = (
        f"Best: {best.name}, with a validation {metric_title(metric)} of {first} against "
        f"{second} for {others[0].name}."
    )
    if any(metric not in run.summary[VALIDATION].get("interval", {}) for run in scored):
        return f"{opening} This score has no interval to tell its lead from noise."
    close = [
        run.name
        for run in others
        if not _surely_differ(best.summary[VALIDATION], run.summary[VALIDATION], metric)
    ]
    if not close:
        return f"{opening} Its lead is beyond noise."
    more = f" and {len(close) - _MOST_NAMED} more" if len(close) > _MOST_NAMED else ""
    return f"{opening} Its lead is within noise of {', '.join(close[:_MOST_NAMED])}{more}."


def _surely_differ(first: Scores, second: Scores, metric: str) -> bool:
    """Whether Newcombe's 95% interval for the difference, from the two intervals, leaves out 0."""
    lower, higher = sorted((first, second), key=lambda scores: scores[metric])
    up = lower["interval"][metric][1] - lower[metric]
    down = higher[metric] - higher["interval"][metric][0]
    return bool(higher[metric] - lower[metric] > math.hypot(up, down))


def unfair_comparisons(runs: Sequence[RunView]) -> list[str]:
    """A sentence for each split whose images or labels are not the same in all runs."""
    stored = [run for run in runs if run.folder.dataset.exists()]
    fingerprints = [read_record(run.folder.dataset)["images"] for run in stored]
    sentences = []
    for split in (VALIDATION, TEST):
        groups: dict[str, list[str]] = {}
        for run, fingerprint in zip(stored, fingerprints, strict=True):
            if split == VALIDATION or run.summary.get(split):
                groups.setdefault(split_digest(fingerprint, split), []).append(run.name)
        if len(groups) > 1:
            sets = "; ".join(", ".join(names) for names in groups.values())
            sentences.append(
                f"These runs were scored on different images or labels, so their {split} scores "
                f"cannot be compared. There are {len(groups)} {split} sets: {sets}."
            )
    return sentences
