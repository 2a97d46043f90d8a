"""A teacher and its student side by side, the same on the console, in the report and in W&B."""

from collections.abc import Callable, Mapping
from typing import Any

from rich.filesize import decimal

from finetune_app.tracking.wording import metric_text, metric_title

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
