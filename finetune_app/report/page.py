"""Fill the report's template."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader

from finetune_app.report import charts
from finetune_app.report.run_view import RunView
from finetune_app.runtime.files import write_text
from finetune_app.runtime.run_folder import RunFolder


def _percent(share: float | None) -> str:
    return f"{share:.1%}" if isinstance(share, int | float) else "-"


def write_report(folders: Sequence[RunFolder], output: Path) -> None:
    runs = [RunView.read(folder) for folder in folders]
    templates = Environment(
        loader=PackageLoader("finetune_app.report"), autoescape=True, trim_blocks=True
    )
    templates.filters["percent"] = _percent
    write_text(output, templates.get_template("page.html").render(runs=runs, charts=charts))
