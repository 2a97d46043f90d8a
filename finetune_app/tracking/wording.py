"""A teacher and its student side by side, the same on the console, in the report and in W&B."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rich.filesize import decimal

# Results in words, the same on the console, in the report and in the model card.


_TITLES = {"r2": "R²", "mae": "MAE", "rmse": "RMSE", "macro_f1": "macro F1", "micro_f1": "micro F1"}
_SHARES = ("accuracy", "balanced_accuracy", "macro_f1", "micro_f1", "mean_average_precision")
_FOUR_PLACES = ("loss", "r2", "quadratic_kappa", "mean_score")
_NAMES_SHOWN, _LONGEST_NAME, _STAGES_SHOWN = 8, 40, 4


def metric_title(metric: str) -> str:
    """Under multi_output, a metric may be named COLUMN/METRIC."""
    column, _, own = metric.rpartition("/")
    return f"{column} {_TITLES.get(own, own.replace('_', ' '))}".lstrip()


def metric_text(metric: str, value: float | None) -> str:
    if value is None:
        return "none"
    if (metric := metric.rpartition("/")[2]) in _SHARES:
        return f"{value:.2%}"
    if metric in _FOUR_PLACES:
        return f"{value:.4f}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def split_title(split: str, summary: Mapping[str, Any]) -> str:
    return "out-of-fold" if split == "validation" and "cross_validation" in summary else split


def stages_text(stages: Sequence[str]) -> str:
    if len(stages) <= _STAGES_SHOWN:
        return ", ".join(stages)
    return f"{stages[0]} to {stages[-1]} ({len(stages)} stages)"


def score_rows(split: str, scores: Mapping[str, Any]) -> Iterator[list[str]]:
    """Each metric with its interval and baseline. `scores` is a split's part of summary.json."""
    for metric, ends in scores.get("interval", {}).items():
        numbers = scores[metric], *ends, scores["baseline"][metric]
        value, low, high, guess = (metric_text(metric, number) for number in numbers)
        where = f"{split} ({scores['samples']:,})"
        yield [where, metric_title(metric), value, f"{low} to {high}", guess]


def score_warnings(split: str, scores: Mapping[str, Any]) -> list[str]:
    lines = []
    if scores.get("beats_guessing") is False:
        lines.append(f"Warning: the {split} images do not show that the model beats guessing.")
    elif weak := [n for n, own in scores.get("outputs", {}).items() if not own["beats_guessing"]]:
        names = ", ".join(weak)
        lines.append(f"Warning: the {split} images do not show that it beats guessing {names}.")
    if missed := scores.get("never_right"):
        names = ", ".join(name[:_LONGEST_NAME] for name in missed[:_NAMES_SHOWN])
        more = f" and {len(missed) - _NAMES_SHOWN:,} more" if len(missed) > _NAMES_SHOWN else ""
        lines.append(f"Warning: on the {split} images the model never gets {names}{more} right.")
    return lines


# Read a summary's confusion matrix, which is dense for few classes and sparse for many.


def confusion_cells(scores: Mapping[str, Any]) -> list[list[int]]:
    """The true class's number, the predicted one's and the count, wherever that is above 0."""
    dense = [
        [actual, predicted, count]
        for actual, counts in enumerate(scores.get("confusion_matrix") or [])
        for predicted, count in enumerate(counts)
        if count
    ]
    return dense or list(scores.get("confusion_pairs") or [])


# A teacher and its student side by side, the same on the console, in the report and in W&B.


_FIGURES: dict[str, Callable[[Mapping[str, Any]], str]] = {
    "Model": lambda model: str(model["model"]),
    "Input": lambda model: "{} x {} px".format(*model["image_size"]),
    "Parameters": lambda model: f"{model['parameters']:,}",
    "Size": lambda model: decimal(model["bytes"]),
    "Latency (PyTorch, CPU)": lambda model: f"{model['latency_ms']:.1f} ms",
}


def side_by_side(summary: Mapping[str, Any]) -> list[list[str]]:
    """Rows of a title, the teacher's figure and the student's."""
    found = summary["distillation"]
    teacher, student = found["teacher"], found["student"]
    rows = [[title, text(teacher), text(student)] for title, text in _FIGURES.items()]
    for split in filter(teacher.get, ("validation", "test")):
        caveat = " (flattered: the teacher was trained on these)" * (split in found["flattered"])
        for metric in summary["metrics"]:
            scores = (metric_text(metric, own[split].get(metric)) for own in (teacher, summary))
            rows.append([f"{split.capitalize()} {metric_title(metric)}{caveat}", *scores])
    return rows
