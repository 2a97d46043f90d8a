"""The report's figures, as data URLs."""

import base64
import csv
import heapq
import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from finetune_app.core.files import as_text
from finetune_app.core.run_folder import Event
from finetune_app.core.terminal import printable
from finetune_app.data.labels.kind import output_name
from finetune_app.report.runs import RunView
from finetune_app.tracking.wording import confusion_cells, metric_text, metric_title

# The report's tables about single classes. However many there are, each table stays short.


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


# The report's figures, as data URLs.


_STYLE: Any = {
    "text.parse_math": False,  # names may hold dollar signs
    "svg.fonttype": "none",  # the browser's fonts know more scripts than matplotlib's
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
}
_BLUE, _ORANGE = "#1d4ed8", "#c2410c"
_MOST_PANELS, _CHARACTERS_ACROSS = 8, 64


def _data_url(figure: Figure) -> str:
    with warnings.catch_warnings(action="ignore"):  # about glyphs that only the browser has
        figure.savefig(svg := io.BytesIO(), format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _line(axes: Axes, events: Sequence[Event], x: str, y: str, **style: Any) -> None:
    points = [(event[x], event[y]) for event in events if y in event]
    axes.plot(*np.array(points, dtype=float).reshape(-1, 2).T, **style)


def _label_metric(axes: Axes, metric: str, images: str = "validation") -> None:
    axes.set_ylabel(f"{images} {metric_title(metric)}")
    if metric_text(metric, 0).endswith("%"):
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _short(name: str, length: int = 24) -> str:
    text = printable(name)
    return text if len(text) <= length else f"{text[: length - 1]}…"


@matplotlib.rc_context(_STYLE)
def curve(run: RunView, metric: str) -> str:
    """A metric or the loss by step, with the phases shaded."""
    figure = Figure(figsize=(5, 3.1), layout="constrained")
    axes = figure.subplots()
    if metric == "loss" and (events := run.events("train")):
        marker = "." if len(events) == 1 else ""  # one point makes no line
        _line(axes, events, "step", "loss", label="training", color="#8fa8c8", lw=1, marker=marker)
    if events := run.events("validation"):
        _line(axes, events, "step", metric, label="validation", color=_ORANGE, marker=".")
    for number, events in enumerate(run.fold_validations()):
        label = None if number else "validation of each fold"
        _line(axes, events, "step", metric, label=label, color=_ORANGE, marker=".", alpha=0.5, lw=1)
    if run.kept_step:
        axes.axvline(run.kept_step, label="kept", color="#374151", linestyle="--", linewidth=1)
    if metric == "loss":
        axes.set_ylabel("loss")
        if axes.lines:
            axes.legend(frameon=False)
    else:
        _label_metric(axes, metric)
    axes.set_xlabel("step")
    axes.locator_params("x", integer=True)
    phases = run.phases()
    for phase in phases:
        shade = 0.1 if phase["index"] % 2 else 0.04
        axes.axvspan(phase["step"], phase["end"], color=_BLUE, alpha=shade, linewidth=0)
        room = round(
            _CHARACTERS_ACROSS * (phase["end"] - phase["step"]) / max(phases[-1]["end"], 1)
        )
        if room > 3:
            middle, above = (phase["step"] + phase["end"]) / 2, axes.get_xaxis_transform()
            axes.text(middle, 1.02, _short(phase["name"], room), ha="center", transform=above)
    return _data_url(figure)


@matplotlib.rc_context(_STYLE)
def race(runs: Sequence[RunView], titles: Sequence[str], metric: str) -> str:
    figure = Figure(figsize=(10, 3.4 + 0.1 * len(runs)), layout="constrained")
    axes = figure.subplots()
    for number, run in enumerate(runs):
        dashes = ("-", "--", ":")[number // 10 % 3]  # there are ten colours
        if pooled := run.summary.get("cross_validation"):
            axes.plot([run.summary["seconds"]], [pooled.get(metric)], "D")
        else:
            _line(axes, run.events("validation"), "seconds", metric, marker=".", linestyle=dashes)
    names = [textwrap.fill(printable(title), _CHARACTERS_ACROSS) for title in titles]
    figure.legend(axes.lines, names, frameon=False, ncols=2, loc="outside lower center")
    axes.set_xlabel("seconds of training")
    _label_metric(axes, metric)
    return _data_url(figure)


@matplotlib.rc_context(_STYLE)
def learning_curve(curve: Mapping[str, Any]) -> str:
    figure = Figure(figsize=(5, 2.8))  # fitting the margins would double the time
    figure.subplots_adjust(0.15, 0.16, 0.97, 0.97)
    axes, (sizes, scores) = figure.subplots(), zip(*curve["points"], strict=True)
    sizes += (2 * sizes[-1],)
    places = np.log(sizes)
    axes.plot(places[:-1], scores, color=_BLUE, marker="o")
    axes.plot(places[-2:], [scores[-1], curve["doubled"]], color=_BLUE, linestyle="--")
    axes.set_xticks(places, [f"{size:,}" for size in sizes])
    axes.set_xlabel("labelled images")
    _label_metric(axes, curve["metric"], "held-out")
    return _data_url(figure)


@matplotlib.rc_context(_STYLE)
def thresholds(curves: Mapping[str, Sequence[Point]]) -> str:
    """Precision and recall against the threshold, for the first classes."""
    # These labels are always alike, and fitting the margins to them would double the time.
    figure, panels = _panels(len(curves), layout=None)
    across, down = 1 / figure.get_size_inches()
    margins = 0.5 * across, 0.45 * down, 1 - 0.2 * across, 1 - 0.25 * down
    figure.subplots_adjust(*margins, wspace=0.35, hspace=0.5)
    for axes, (name, points) in zip(panels, curves.items(), strict=False):
        levels = [point["threshold"] for point in points]
        for field, colour in (("precision", _BLUE), ("recall", _ORANGE)):
            values = [point[field] for point in points]
            axes.step(levels, values, where="post", color=colour, label=field)
        axes.set(title=_short(name), xlabel="threshold", xlim=(0, 1), ylim=(0, 1.03))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    panels[0].legend(frameon=False)
    return _data_url(figure)


@matplotlib.rc_context(_STYLE)
def scatter(pairs: Mapping[str, Sequence[Sequence[float]]]) -> str:
    """Predicted against true numbers, for the first targets."""
    figure, panels = _panels(len(pairs), layout="constrained")
    for axes, (name, points) in zip(panels, pairs.items(), strict=False):
        true, predicted = np.array(points, dtype=float).T
        axes.plot(true, predicted, ".", color=_ORANGE, alpha=0.45, markeredgewidth=0)
        axes.axline((true[0], true[0]), slope=1, color="#6b7280", linewidth=0.8)
        axes.set(title=_short(name), xlabel="label", ylabel="predicted")
    return _data_url(figure)


def _panels(wanted: int, layout: Literal["constrained"] | None) -> tuple[Figure, list[Axes]]:
    count = min(wanted, _MOST_PANELS)
    rows, columns = math.ceil(count / 4), min(count, 4)
    side = 2.5 if columns > 2 else 3.6
    figure = Figure(figsize=(side * columns, 0.85 * side * rows), layout=layout)
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


@matplotlib.rc_context(_STYLE)
def confusion_map(matrix: Sequence[Sequence[int]]) -> str:
    """For too many classes to label."""
    counts = np.array(matrix)
    figure = Figure(figsize=(5.6, 4.8), layout="constrained")
    axes = figure.subplots()
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.set(xlabel="predicted class number", ylabel="true class number")
    figure.colorbar(image, label="share of the true class")
    return _data_url(figure)
