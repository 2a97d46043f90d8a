"""The report's tables about single classes. However many there are, each table stays short."""

import csv
import heapq
from dataclasses import replace
from typing import Any

from finetune_app.data.outputs import output_name
from finetune_app.report.run_view import RunView
from finetune_app.runtime.spreadsheet import as_text
from finetune_app.tracking.confusion import confusion_cells

MOST_LISTED, _MOST_PAIRS, _MOST_THRESHOLDS = 1000, 15, 100
RECALLS = (0.5, 0.8, 0.9, 0.95, 0.99)

Point = dict[str, float]


def columns(run: RunView) -> dict[str, RunView]:
    """For each column of a multi-output run, the view of a run that learned it alone."""
    found = {}
    for name, scores in run.scores.get("outputs", {}).items():
        summary = run.summary | {key: scores[key] for key in ("task", "classes", "select")}
        for split in ("validation", "test"):
            summary[split] = (summary[split] or {}).get("outputs", {}).get(name)
        summary["calibration"] = (summary.get("calibration") or {}).get("outputs", {}).get(name)
        summary |= {"metrics": list(scores["interval"]), "column": name}
        found[name] = replace(run, summary=summary)
    return found


def weakest_first(run: RunView) -> list[dict[str, Any]]:
    """The scores of each class that has images in the split shown, with its name and number."""
    per_class = run.scores["per_class"]
    rows = [
        {"number": number, "name": name, **per_class[name]}
        for number, name in enumerate(run.summary["classes"])
        if per_class[name]["samples"]
    ]
    return sorted(rows, key=lambda row: row.get("average_precision", row["recall"]))


def confused_pairs(run: RunView) -> list[tuple[int, str, str]]:
    classes = run.summary["classes"]
    wrong = (cell for cell in confusion_cells(run.scores) if cell[0] != cell[1])
    worst = heapq.nlargest(_MOST_PAIRS, wrong, key=lambda cell: cell[2])
    return [(count, classes[actual], classes[predicted]) for actual, predicted, count in worst]


def threshold_curves(run: RunView) -> dict[str, list[Point]]:
    """For the weakest classes, precision and recall as the threshold falls."""
    if not run.folder.thresholds.exists():
        return {}
    shown = [row["name"] for row in weakest_first(run)[:_MOST_THRESHOLDS]]
    if column := run.summary.get("column"):
        shown = [output_name(column, name) for name in shown]
    # Written as in the file, where what UTF-8 cannot hold is escaped.
    names = {as_text(name).encode(errors="backslashreplace").decode(): name for name in shown}
    curves: dict[str, list[Point]] = {name: [] for name in names.values()}
    with run.folder.thresholds.open(
        encoding="utf-8", errors="backslashreplace", newline=""
    ) as file:
        for row in csv.DictReader(file):
            if (cell := row.pop("class")) in names:
                curves[names[cell]].append({key: float(value) for key, value in row.items()})
    return {name: points for name, points in curves.items() if points}


def reaching(points: list[Point], recall: float) -> Point | None:
    """The highest threshold that surely finds this share of a class."""
    return next((point for point in points if point.get("sure_recall", 0) >= recall), None)
