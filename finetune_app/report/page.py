"""Fill the report's template."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from finetune_app.core.files import require_writable, write_text
from finetune_app.core.run_folder import RunFolder
from finetune_app.report import charts
from finetune_app.report import charts as classes
from finetune_app.report import runs as comparison
from finetune_app.report.runs import RunView
from finetune_app.tracking.wording import metric_text, metric_title, side_by_side


def _percent(share: float | None) -> str:
    return f"{share:.1%}" if isinstance(share, int | float) else "-"


def _score(value: float | None, metric: str) -> str:
    text = metric_text(metric, value) if isinstance(value, int | float) else "-"
    return _percent(value) if text.endswith("%") else text


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "-" if value is None else value


def write_report(folders: Sequence[RunFolder], output: Path) -> None:
    require_writable(output, "report")
    runs = [RunView.read(folder) for folder in folders]
    templates = Environment(
        loader=PackageLoader("finetune_app.report"), autoescape=True, trim_blocks=True
    )
    templates.filters.update(percent=_percent, score=_score, cell=_cell, in_words=metric_title)
    templates.filters.update(side_by_side=side_by_side)
    page = templates.get_template("page.html")
    write_text(
        output, page.render(runs=runs, charts=charts, classes=classes, comparison=comparison)
    )
