"""What the columns of `task=multi_output` are called in scores, answers and stored records.

Each column is an output of its own. In the task's targets a class is one-hot, and an unknown cell
is NaN in all of its column's span. A column's metrics are named `COLUMN/METRIC`, and `mean_score`
is the mean of each column's leading metric.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from finetune_app.core.config import TrainConfig
from finetune_app.core.errors import UserError
from finetune_app.data.labels.kind import column_and_label, output_name
from finetune_app.data.labels.spec import LabelSpec
from finetune_app.tasks.metrics import beats_guessing
from finetune_app.tasks.output import Answerer, Output, PredictOptions, Scores

NAME = "multi_output"
MEAN_SCORE = "mean_score"
ABOUT_OUTPUTS = (
    "Its outputs are named `COLUMN=CLASS`, or `COLUMN` for a number. With `task` from "
    "`config.json`, take `outputs * scale + shift`. That gives the numbers in their own units, "
    "and a softmax over each column's classes gives calibrated probabilities."
)


def prepare(config: TrainConfig, targets_by_output: Mapping[Output, np.ndarray]) -> list[str]:
    """Prepare each column on its known training targets. Returns notes for the user."""
    if isinstance(config.class_weights, list):
        raise UserError("With task=multi_output, train.class_weights cannot be a list.")
    config = replace(config, select="auto")  # train.select names a metric of the whole task
    for output, targets in targets_by_output.items():
        if output.is_number:
            output.prepare(replace(config, class_weights=None), targets)
        elif len(np.unique(targets)) < 2:
            raise UserError(
                f"The training images have fewer than two classes in the column {output.name}, "
                "so there is nothing to learn. Name other columns with data.label_column."
            )
        else:
            output.prepare(config, targets)

    outputs = list(targets_by_output)
    kinds = ", ".join(f"{output.name} ({output.in_words()})" for output in outputs)
    return [
        f"The outputs are {kinds}; data.column_kinds changes that.",
        f"{MEAN_SCORE} is the mean of {', '.join(leading_metrics(outputs))}.",
    ]


# Scores. A column without a known cell is missing from `by_output`.


def metric_name(output: Output, metric: str) -> str:
    return f"{output.name}/{metric}" if output.is_column else metric


def metric_names(outputs: Sequence[Output]) -> tuple[str, ...]:
    names = [MEAN_SCORE]
    for output in outputs:
        names += [metric_name(output, metric) for metric in output.metrics]
    return tuple(names)


def leading_metrics(outputs: Sequence[Output]) -> list[str]:
    return [metric_name(output, output.select) for output in outputs]


def joined_scores(
    metrics: Sequence[str], by_output: Mapping[Output, Scores], samples: int
) -> Scores:
    """The metrics of a missing column are None."""
    losses = [scores["loss"] for scores in by_output.values()]
    totals = {"loss": fmean(losses or [np.nan]), "samples": samples}
    return dict.fromkeys(metrics) | _flattened(by_output) | totals


def per_class(by_output: Mapping[Output, Scores]) -> Scores:
    rows = {}
    for output, scores in by_output.items():
        for label, row in scores.get("per_class", {}).items():
            rows[output_name(output.name, label)] = row
    return rows


def column_report(
    output: Output, reduced: np.ndarray, targets: np.ndarray, groups: np.ndarray | None
) -> Scores:
    """All that `evaluate` would say of a model with only this output."""
    context = output.baseline_and_intervals(reduced, targets, groups)
    return {
        "task": output.kind,
        "classes": output.classes,
        "select": output.select,
        **output.scores(reduced, targets),
        **context,
        "beats_guessing": beats_guessing(context, output.select, output.lower_is_better),
        "calibration_error": output.calibration_error(reduced, targets),
    }


def joined_context(reports: Mapping[Output, Scores]) -> Scores:
    """The mean's interval is the mean of the intervals, which errs on the wide side."""
    never_right = []
    for output, report in reports.items():
        never_right += [output_name(output.name, label) for label in report["never_right"]]
    return {
        "baseline": _flattened({output: reports[output]["baseline"] for output in reports}),
        "interval": _flattened({output: reports[output]["interval"] for output in reports}),
        "never_right": never_right,
        "outputs": {output.name: report for output, report in reports.items()},
    }


def joined_calibration(outcomes: Mapping[Output, Scores]) -> Scores:
    return {
        "error_before": fmean(outcome["error_before"] for outcome in outcomes.values()),
        "error_after": fmean(outcome["error_after"] for outcome in outcomes.values()),
        "outputs": {output.name: outcome for output, outcome in outcomes.items()},
    }


def _flattened(by_output: Mapping[Output, Scores]) -> Scores:
    """`mean_score`, then the columns' metrics under their long names. They may be intervals."""
    leading = [scores[output.select] for output, scores in by_output.items()]
    flat = {MEAN_SCORE: np.mean(leading or [np.nan], 0).tolist()}
    for output, scores in by_output.items():
        for metric in output.metrics:
            flat[metric_name(output, metric)] = scores[metric]
    return flat


# Answers


def answerer(outputs: Sequence[Output], options: PredictOptions) -> Answerer:
    thresholds: dict[str, dict[str, float]] = {output.name: {} for output in outputs}
    for name, threshold in options.thresholds.items():
        column, label = column_and_label(name)
        if not label:
            raise UserError("A column of numbers takes no threshold.")
        thresholds[column][label] = threshold

    has_classes = not all(output.is_number for output in outputs)
    answerers = {}
    for output in outputs:
        column_options = replace(options, thresholds=thresholds[output.name])
        if output.is_number and has_classes:  # the options are meant for the other columns
            column_options = PredictOptions()
        answerers[output] = output.answerer(column_options)

    def answer(row: np.ndarray) -> dict[str, Any]:
        answers = {output.name: answerers[output](row[output.span]) for output in outputs}
        return {"outputs": answers}

    return answer


# The stored record


def to_record(outputs: Sequence[Output]) -> dict[str, Any]:
    """`Task.restore` reads only `outputs`. The rest is for those who use the plain library."""
    records = {}
    for output in outputs:
        # In the form of a whole task's record.
        record = {"name": output.kind, "select": output.select, **LabelSpec().to_record()}
        records[output.name] = record | output.to_record()
    return {
        "columns": {output.name: [output.span.start, output.span.stop] for output in outputs},
        "scale": np.concatenate([output.scale for output in outputs]).tolist(),
        "shift": np.concatenate([output.shift for output in outputs]).tolist(),
        "outputs": records,
    }
