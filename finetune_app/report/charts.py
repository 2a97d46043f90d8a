"""The report's figures, as data URLs."""

import base64
import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from finetune_app.report.run_view import RunView
from finetune_app.runtime.terminal import printable

_STYLE: Any = {
    "text.parse_math": False,  # names may hold dollar signs
    "svg.fonttype": "none",  # the browser's fonts know more scripts than matplotlib's
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _data_url(figure: Figure) -> str:
    with warnings.catch_warnings(action="ignore"):  # about glyphs that only the browser has
        figure.savefig(svg := io.BytesIO(), format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _line(axes: Axes, run: RunView, kind: str, field: str, **style: Any) -> None:
    events = run.events(kind)
    values = np.array([event[field] for event in events], dtype=float)
    axes.plot([event["step"] for event in events], values, **style)


@matplotlib.rc_context(_STYLE)
def curves(run: RunView) -> str:
    figure = Figure(figsize=(10, 3.1), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    _line(loss, run, "train", "loss", label="training", color="#8fa8c8", linewidth=1)
    _line(loss, run, "validation", "loss", label="validation", color="#c2410c", marker=".")
    _line(accuracy, run, "validation", "accuracy", color="#c2410c", marker=".")
    loss.set(xlabel="step", ylabel="loss")
    loss.legend(frameon=False)
    accuracy.set(xlabel="step", ylabel="validation accuracy")
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (loss, accuracy):
        for phase in run.phases():
            shade = 0.1 if phase["index"] % 2 else 0.04
            axes.axvspan(phase["step"], phase["end"], color="#1d4ed8", alpha=shade, linewidth=0)
            middle, above = (phase["step"] + phase["end"]) / 2, axes.get_xaxis_transform()
            axes.text(middle, 1.02, printable(phase["name"]), ha="center", transform=above)
    return _data_url(figure)


@matplotlib.rc_context(_STYLE)
def comparison(runs: Sequence[RunView]) -> str:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        events = run.events("validation")
        axes.plot([e["seconds"] for e in events], [e["accuracy"] for e in events], marker=".")
    axes.legend(axes.lines, [printable(run.name) for run in runs], frameon=False)
    axes.set(xlabel="seconds of training", ylabel="validation accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _data_url(figure)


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
