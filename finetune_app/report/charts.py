"""The report's figures, each as an SVG in a data URL."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from finetune_app.core.run_folder import Event
from finetune_app.core.terminal import printable
from finetune_app.report.runs import RunView
from finetune_app.tracking.wording import is_percent_metric, metric_title

_STYLE: Any = {
    "text.parse_math": False,  # names may hold dollar signs
    "svg.fonttype": "none",  # the browser's fonts know more scripts than matplotlib's
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
}
_BLUE = "#1d4ed8"
_PALE_BLUE = "#8fa8c8"
_ORANGE = "#c2410c"
_GREY = "#6b7280"
_DARK_GREY = "#374151"
# matplotlib has ten colours, so each further ten lines take the next style.
_LINE_STYLES = ("-", "--", ":")
_MAX_PANELS = 8
_PANELS_PER_ROW = 4
# What fits across a figure of five inches.
_CHARACTERS_ACROSS = 64

# A row of thresholds.csv.
ThresholdPoint = dict[str, float]


@matplotlib.rc_context(_STYLE)
def training_curve(run: RunView, metric: str) -> str:
    """A metric or the loss by step, with the phases shaded."""
    figure = Figure(figsize=(5, 3.1), layout="constrained")
    axes = figure.subplots()
    steps = run.events("train")
    if metric == "loss" and steps:
        marker = "." if len(steps) == 1 else ""  # one point makes no line
        _plot(axes, steps, "step", "loss", label="training", color=_PALE_BLUE, lw=1, marker=marker)
    if events := run.events("validation"):
        _plot(axes, events, "step", metric, label="validation", color=_ORANGE, marker=".")
    for index, events in enumerate(run.fold_validations()):
        label = "validation of each fold" if index == 0 else None
        _plot(axes, events, "step", metric, label=label, color=_ORANGE, marker=".", alpha=0.5, lw=1)
    if run.kept_step:
        axes.axvline(run.kept_step, label="kept", color=_DARK_GREY, linestyle="--", linewidth=1)

    if metric == "loss":
        axes.set_ylabel("loss")
        if axes.lines:
            axes.legend(frameon=False)
    else:
        _label_metric(axes, metric)
    axes.set_xlabel("step")
    axes.locator_params("x", integer=True)
    _shade_phases(axes, run.phases())
    return _data_url(figure)


@matplotlib.rc_context(_STYLE)
def scores_over_time(runs: Sequence[RunView], titles: Sequence[str], metric: str) -> str:
    """Each run's validation score against its training time."""
    figure = Figure(figsize=(10, 3.4 + 0.1 * len(runs)), layout="constrained")
    axes = figure.subplots()
    for index, run in enumerate(runs):
        if out_of_fold := run.summary.get("cross_validation"):  # such a run has only one score
            axes.plot([run.summary["seconds"]], [out_of_fold.get(metric)], "D")
        else:
            style = _LINE_STYLES[index // 10 % len(_LINE_STYLES)]
            _plot(axes, run.events("validation"), "seconds", metric, marker=".", linestyle=style)
    labels = [textwrap.fill(printable(title), _CHARACTERS_ACROSS) for title in titles]
    figure.legend(axes.lines, labels, frameon=False, ncols=2, loc="outside lower center")
    axes.set_xlabel("seconds of training")
    _label_metric(axes, metric)
    return _data_url(figure)


@matplotlib.rc_context(_STYLE)
def learning_curve(curve: Mapping[str, Any]) -> str:
    """The score by the number of labelled images, with the estimate for twice as many dashed."""
    sizes = [size for size, _ in curve["points"]]
    scores = [score for _, score in curve["points"]]
    sizes.append(2 * sizes[-1])
    log_sizes = np.log(sizes)

    figure = Figure(figsize=(5, 2.8))  # fitting the margins would double the time
    figure.subplots_adjust(left=0.15, bottom=0.16, right=0.97, top=0.97)
    axes = figure.subplots()
    axes.plot(log_sizes[:-1], scores, color=_BLUE, marker="o")
    axes.plot(log_sizes[-2:], [scores[-1], curve["doubled"]], color=_BLUE, linestyle="--")
    axes.set_xticks(log_sizes, [f"{size:,}" for size in sizes])
    axes.set_xlabel("labelled images")
    _label_metric(axes, curve["metric"], split="held-out")
    return _data_url(figure)


@matplotlib.rc_context(_STYLE)
def thresholds(curves: Mapping[str, Sequence[ThresholdPoint]]) -> str:
    """Precision and recall against the threshold, for the first classes."""
    # The labels are always alike, and fitting the margins to them would double the time.
    figure, panels = _panels(len(curves), layout=None)
    width, height = figure.get_size_inches()
    figure.subplots_adjust(
        left=0.5 / width,
        bottom=0.45 / height,
        right=1 - 0.2 / width,
        top=1 - 0.25 / height,
        wspace=0.35,
        hspace=0.5,
    )
    for axes, (name, points) in zip(panels, curves.items(), strict=False):
        levels = [point["threshold"] for point in points]
        for field, color in (("precision", _BLUE), ("recall", _ORANGE)):
            values = [point[field] for point in points]
            axes.step(levels, values, where="post", color=color, label=field)
        axes.set(title=_shortened(name), xlabel="threshold", xlim=(0, 1), ylim=(0, 1.03))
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
        axes.axline((true[0], true[0]), slope=1, color=_GREY, linewidth=0.8)
        axes.set(title=_shortened(name), xlabel="label", ylabel="predicted")
    return _data_url(figure)


@matplotlib.rc_context(_STYLE)
def confusion_map(matrix: Sequence[Sequence[int]]) -> str:
    """A confusion matrix with too many classes to label."""
    counts = np.array(matrix)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    figure = Figure(figsize=(5.6, 4.8), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.set(xlabel="predicted class number", ylabel="true class number")
    figure.colorbar(image, label="share of the true class")
    return _data_url(figure)


def _plot(axes: Axes, events: Sequence[Event], x: str, y: str, **style: Any) -> None:
    """One field of the events against another. A null becomes NaN, which leaves a gap."""
    events = [event for event in events if y in event]
    x_values = np.array([event[x] for event in events], dtype=float)
    y_values = np.array([event[y] for event in events], dtype=float)
    axes.plot(x_values, y_values, **style)


def _shade_phases(axes: Axes, phases: Sequence[dict[str, Any]]) -> None:
    for phase in phases:
        start = phase["step"]
        end = phase["end"]
        alpha = 0.1 if phase["index"] % 2 else 0.04
        axes.axvspan(start, end, color=_BLUE, alpha=alpha, linewidth=0)
        total_steps = max(phases[-1]["end"], 1)
        characters = round(_CHARACTERS_ACROSS * (end - start) / total_steps)
        if characters > 3:
            name = _shortened(phase["name"], characters)
            # This transform takes x in steps, and y in heights of the axes.
            transform = axes.get_xaxis_transform()
            axes.text((start + end) / 2, 1.02, name, ha="center", transform=transform)


def _label_metric(axes: Axes, metric: str, split: str = "validation") -> None:
    axes.set_ylabel(f"{split} {metric_title(metric)}")
    if is_percent_metric(metric):
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _panels(count: int, layout: Literal["constrained"] | None) -> tuple[Figure, list[Axes]]:
    count = min(count, _MAX_PANELS)
    rows = math.ceil(count / _PANELS_PER_ROW)
    columns = min(count, _PANELS_PER_ROW)
    inches = 2.5 if columns > 2 else 3.6
    figure = Figure(figsize=(inches * columns, 0.85 * inches * rows), layout=layout)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _shortened(name: str, max_length: int = 24) -> str:
    text = printable(name)
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def _data_url(figure: Figure) -> str:
    svg = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about glyphs that only the browser has
        figure.savefig(svg, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
