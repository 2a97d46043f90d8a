"""What sets several runs apart: their settings, their scores and the images behind those."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from finetune_app.checkpoint.migrate import read_configs
from finetune_app.config import flatten
from finetune_app.data.fingerprint import split_digest
from finetune_app.data.samples import TEST, VALIDATION
from finetune_app.report.run_view import RunView
from finetune_app.runtime.files import read_record
from finetune_app.tasks.registry import task_class
from finetune_app.tasks.task import Scores
from finetune_app.tracking.wording import metric_text, metric_title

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
    task = task_class(scored[0].task)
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
