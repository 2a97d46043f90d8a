"""Fill the report's templates, and build their tables of classes."""

import csv
import heapq
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from finetune_app.core.errors import counted
from finetune_app.core.files import as_text, require_writable, write_text
from finetune_app.core.run_folder import RunFolder
from finetune_app.data.labels.kind import output_name
from finetune_app.report import answer, charts
from finetune_app.report import runs as comparison
from finetune_app.report.charts import ThresholdPoint
from finetune_app.report.runs import RunView
from finetune_app.tracking import wording

# However many classes there are, each table stays short.
_MAX_CLASS_ROWS = 1000
_MAX_CONFUSED_PAIRS = 15
_MAX_THRESHOLD_ROWS = 100
# The columns of the table of thresholds.
_TARGET_RECALLS = (0.8, 0.9, 0.95, 0.99)
_USUAL_THRESHOLD = 0.5


def write_report(folders: Sequence[RunFolder], output: Path) -> None:
    require_writable(output, "report")
    runs = [RunView.read(folder) for folder in folders]
    templates = Environment(
        loader=_UnindentingLoader("finetune_app.report"), autoescape=True, trim_blocks=True
    )
    templates.filters.update(
        percent=_percent,
        score=_score,
        cell=_cell,
        metric_title=wording.metric_title,
    )
    page = templates.get_template("page.html").render(
        runs=runs,
        answer=answer,
        counted=counted,
        charts=charts,
        comparison=comparison,
        wording=wording,
        weakest_classes=_weakest_classes,
        confused_pairs=_confused_pairs,
        threshold_table=_threshold_table,
        point_for_recall=_point_for_recall,
        max_class_rows=_MAX_CLASS_ROWS,
    )
    write_text(output, page)


class _UnindentingLoader(PackageLoader):
    """The templates are indented for their readers. In a long table that would double the size."""

    def get_source(self, environment: Environment, template: str) -> tuple[str, str, Any]:
        source, path, is_up_to_date = super().get_source(environment, template)
        return re.sub(r"(?m)^ +", "", source), path, is_up_to_date


# A filter may get None, or Jinja's Undefined, where a record lacks the value.


def _percent(share: Any) -> str:
    return f"{share:.1%}" if isinstance(share, int | float) else "-"


def _score(value: Any, metric: str) -> str:
    if not isinstance(value, int | float):
        return "-"
    if wording.is_percent_metric(metric):
        return _percent(value)
    return wording.metric_text(metric, value)


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return wording.number_text(value)
    return "-" if value is None else value


def _weakest_classes(run: RunView) -> list[dict[str, Any]]:
    """The name, number and scores of each class that has images, the weakest first."""
    per_class = run.scores["per_class"]
    rows = []
    for number, name in enumerate(run.summary["classes"]):
        if per_class[name]["samples"]:
            rows.append({"number": number, "name": name, **per_class[name]})
    return sorted(rows, key=lambda row: row.get("average_precision", row["recall"]))


def _confused_pairs(run: RunView) -> list[tuple[int, str, str]]:
    """The commonest mistakes: their count, the true class and the predicted one."""
    classes = run.summary["classes"]
    mistakes = []
    for actual, predicted, count in wording.confusion_cells(run.scores):
        if actual != predicted:
            mistakes.append((count, classes[actual], classes[predicted]))
    return heapq.nlargest(_MAX_CONFUSED_PAIRS, mistakes, key=lambda mistake: mistake[0])


def _threshold_table(run: RunView) -> dict[str, Any]:
    """The classes and the recalls that have any threshold to offer."""
    curves = {
        name: points
        for name, points in _threshold_curves(run).items()
        if any(_point_for_recall(points, recall) for recall in _TARGET_RECALLS)
    }
    recalls = [
        recall
        for recall in _TARGET_RECALLS
        if any(_point_for_recall(points, recall) for points in curves.values())
    ]
    return {"curves": curves, "recalls": recalls}


def _threshold_curves(run: RunView) -> dict[str, list[ThresholdPoint]]:
    """For the weakest classes, precision and recall as the threshold falls."""
    path = run.folder.thresholds
    if not path.exists():
        return {}
    names = [row["name"] for row in _weakest_classes(run)[:_MAX_THRESHOLD_ROWS]]
    if column := run.summary.get("column"):
        names = [output_name(column, name) for name in names]
    # The file escapes formulas, and what UTF-8 cannot hold.
    name_by_cell = {
        as_text(name).encode(errors="backslashreplace").decode(): name for name in names
    }

    curves: dict[str, list[ThresholdPoint]] = {name: [] for name in names}
    with path.open(encoding="utf-8", errors="backslashreplace", newline="") as file:
        for row in csv.DictReader(file):
            name = name_by_cell.get(row.pop("class"))
            if name is not None:
                curves[name].append({key: float(value) for key, value in row.items()})
    return {name: points for name, points in curves.items() if points}


def _point_for_recall(points: list[ThresholdPoint], recall: float) -> ThresholdPoint | None:
    """The highest threshold at which the lower confidence bound of the recall is this high.

    None if there is none, or if it would find no more than the model does without it.
    """
    for point in points:
        if point.get("sure_recall", 0) >= recall:
            return point if point["threshold"] < _USUAL_THRESHOLD else None
    return None
