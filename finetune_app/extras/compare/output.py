"""A comparison in words and tables, on a terminal or on a page with the images that changed."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader

from finetune_app.core import terminal
from finetune_app.core.errors import counted
from finetune_app.core.files import write_text
from finetune_app.data.images.decode import upright
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.extras.compare.comparison import Comparison
from finetune_app.extras.review.pictures import thumbnail
from finetune_app.tasks import paired
from finetune_app.tracking.wording import is_percent_metric, metric_text, metric_title, names_text

_CLASS_HEADER = ("Class", "Images", "Metric", "Old", "New")
_MAX_ROWS_ON_TERMINAL = 20
_MAX_ROWS_ON_PAGE = 1000
_MAX_PICTURES = 200  # of each kind
_VERDICTS = {
    paired.BETTER: "The verdict is that the new model is better.",
    paired.WORSE: "The verdict is that the new model is worse.",
    paired.TIE: "The verdict is a tie: these images cannot tell the two models apart.",
}


def show(result: dict[str, Any]) -> None:
    rows = _class_rows(result)
    terminal.show_table(_CLASS_HEADER, rows[:_MAX_ROWS_ON_TERMINAL])
    if len(rows) > _MAX_ROWS_ON_TERMINAL:
        terminal.say(f"--output and the JSON in a pipe have all {len(rows):,} classes.")
    for sentence in _sentences(result):
        terminal.say(sentence)


def write_page(comparison: Comparison, old_name: str, new_name: str, path: Path) -> None:
    changes = comparison.changes
    from_the_worst = np.argsort(changes, kind="stable")
    worse = from_the_worst[: (changes < 0).sum()]
    better = from_the_worst[::-1][: (changes > 0).sum()]
    templates = Environment(loader=PackageLoader(__package__, ""), autoescape=True)
    page = templates.get_template("page.html").render(
        old=old_name,
        new=new_name,
        sentences=_sentences(comparison.result),
        header=_CLASS_HEADER,
        rows=_class_rows(comparison.result)[:_MAX_ROWS_ON_PAGE],
        galleries={
            title: (len(rows), [_picture(comparison, row) for row in rows[:_MAX_PICTURES]])
            for title, rows in (("worse", worse), ("better", better))
        },
    )
    write_text(path, page)


def _sentences(result: dict[str, Any]) -> list[str]:
    metric = result["metric"]
    images = f"{result['samples']:,} images"
    if result["groups"] < result["samples"]:
        images += f" in {result['groups']:,} groups"
    low, high = (_gain_text(metric, end) for end in result["interval"])
    sentences = [
        _VERDICTS[result["verdict"]],
        f"On {images}, {metric_title(metric)} went from {metric_text(metric, result['old'])} to "
        f"{metric_text(metric, result['new'])}. The 95% interval of the gain is {low} to {high}. "
        f"{counted(result['better'], 'image')} got better, and {result['worse']:,} worse.",
    ]
    if result["left_out"]:
        sentences.append(
            f"Left out {counted(result['left_out'], 'image')} that a model was trained on."
        )
    for key, model in (("new_classes", "new"), ("dropped_classes", "old")):
        if result[key]:
            names = names_text(list(result[key]), 10)
            sentences.append(
                f"Only the {model} model knows {names}, so the verdict is without those."
            )
    return sentences


def _gain_text(metric: str, gain: float) -> str:
    return f"{100 * gain:+.1f} points" if is_percent_metric(metric) else f"{gain:+.4g}"


def _class_rows(result: dict[str, Any]) -> list[list[str]]:
    """Those that only one model knows, and then the others from the largest loss on."""
    classes = result["classes"]
    by_gain = sorted(classes, key=lambda name: classes[name]["new"] - classes[name]["old"])
    scores = result["dropped_classes"] | result["new_classes"]
    scores |= {name: classes[name] for name in by_gain}
    rows = []
    for name, row in scores.items():
        if metric := row["metric"]:
            values = [
                metric_text(metric, row[key]) if key in row else "-" for key in ("old", "new")
            ]
            rows.append([name, f"{row['samples']:,}", metric_title(metric), *values])
    return rows


def _picture(comparison: Comparison, row: int) -> dict[str, str]:
    source = comparison.images.source
    index = int(comparison.new.predictions.indices[row])
    picture = {"name": source.name(index), "label": source.label(index), "thumbnail": ""}
    for key, (task, rows) in (("old", comparison.old), ("new", comparison.new)):
        picture[key] = task.describe(task.values(rows.logits[[row]])[0])
    with suppress(UnreadableImage):
        preprocessing = comparison.images.predictor.preprocessing
        picture["thumbnail"] = thumbnail(upright(source.load(index), preprocessing))
    return picture
