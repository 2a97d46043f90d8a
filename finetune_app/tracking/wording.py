"""A run and its results in words, the same on the console, in W&B, the report and the model card.

`summary` is the content of summary.json, and `scores` one split's part of it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.filesize import decimal

from finetune_app.core.errors import counted

_METRIC_TITLES = {
    "r2": "R²",
    "mae": "MAE",
    "rmse": "RMSE",
    "macro_f1": "macro F1",
    "micro_f1": "micro F1",
}
_PERCENT_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "macro_f1",
    "micro_f1",
    "mean_average_precision",
    "average_precision",
    "recall",
)
_FOUR_DECIMAL_METRICS = ("loss", "r2", "quadratic_kappa", "mean_score")
# These keep a message to about one line.
_MAX_STAGES_NAMED = 4
_MAX_CLASSES_NAMED = 10
_MAX_NAME_LENGTH = 40


def describe_setup(engine_name: str, world_size: int, precision: str) -> str:
    """Such as "1 process, fp32" or "2 processes, FSDP1, bf16"."""
    processes = "1 process" if world_size == 1 else f"{world_size} processes"
    if engine_name == "single":
        return f"{processes}, {precision}"
    return f"{processes}, {engine_name.upper()}, {precision}"


def metric_title(metric: str) -> str:
    """Under multi_output, a metric may be named COLUMN/METRIC."""
    column, _, name = metric.rpartition("/")
    title = _METRIC_TITLES.get(name, name.replace("_", " "))
    return f"{column} {title}".lstrip()


def is_percent_metric(metric: str) -> bool:
    return metric.rpartition("/")[2] in _PERCENT_METRICS


def metric_text(metric: str, value: float | None) -> str:
    if value is None:
        return "none"
    if is_percent_metric(metric):
        return f"{value:.1%}"
    if metric.rpartition("/")[2] in _FOUR_DECIMAL_METRICS:
        return f"{value:.4f}"
    return number_text(value)


def number_text(value: float) -> str:
    """A number of unknown scale, to four digits, but with no exponent when it is large."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def split_title(split: str, summary: Mapping[str, Any]) -> str:
    is_out_of_fold = split == "validation" and "cross_validation" in summary
    split_name = "out-of-fold" if is_out_of_fold else split
    if summary.get("distillation", {}).get("has_no_labels"):
        return f"{split_name} (agreement with the teacher)"
    # An update's score must not pass for the model's where it leaves old classes out.
    update = summary.get("update")
    unmeasured = set(update[split]["unmeasured"]) if update and update[split] else set()
    if update and unmeasured.intersection(update["old_classes"]):
        total = len(update["old_classes"]) + len(update["new_classes"])
        return f"{split_name} ({total - len(unmeasured):,} of {total:,} classes)"
    return split_name


def stages_text(stages: Sequence[str]) -> str:
    if len(stages) <= _MAX_STAGES_NAMED:
        return ", ".join(stages)
    return f"{stages[0]} to {stages[-1]} ({len(stages)} stages)"


def names_text(names: Sequence[str], limit: int) -> str:
    """Such as "a, b and 3 more"."""
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit:,} more"
    return text


def shipped_text(summary: Mapping[str, Any]) -> str:
    """Which model a finished run has kept, and why if that is not its last."""
    phases = [phase for phase in summary["phases"] if phase["steps"]]
    step = (summary["validation"] or {}).get("step", summary["steps"])
    index = sum(phase["first_step"] < step for phase in phases) - 1
    kept = phases[index]
    text = f"The shipped model is {summary['model']} from phase {index} ({kept['name']})"
    if step < kept["first_step"] + kept["steps"]:
        text += f", at step {step:,}, which did best on the validation images"
    text += "."
    if "cross_validation" in summary:
        text += f" It learned from all {len(summary['cross_validation']['folds'])} folds."
    if later := [phase["name"] for phase in phases[index + 1 :]]:
        text += (
            f" Further training ({names_text(later, _MAX_STAGES_NAMED)}) was discarded: its "
            "validation score was lower, or about the same with a higher loss."
        )
    return text


SCORE_HEADER = ("Images", "Metric", "Score", "95% interval", "Always guessing")


def score_rows(split: str, scores: Mapping[str, Any]) -> list[list[str]]:
    """A row for each metric: the images, its title, its score, its interval and its baseline."""
    rows = []
    for metric, (low, high) in scores.get("interval", {}).items():
        images = f"{split} ({scores['samples']:,})"
        score = metric_text(metric, scores[metric])
        interval = f"{metric_text(metric, low)} to {metric_text(metric, high)}"
        baseline = metric_text(metric, scores["baseline"][metric])
        rows.append([images, metric_title(metric), score, interval, baseline])
    return rows


def score_warnings(split: str, scores: Mapping[str, Any]) -> list[str]:
    lines = []
    outputs = scores.get("outputs", {})
    weak_outputs = [name for name, output in outputs.items() if not output["beats_guessing"]]
    if scores.get("beats_guessing") is False:
        lines.append(f"Warning: the {split} images do not show that the model beats guessing.")
    elif weak_outputs:
        names = ", ".join(weak_outputs)
        lines.append(f"Warning: the {split} images do not show that it beats guessing {names}.")
    if missed := scores.get("never_right"):
        names = names_text([name[:_MAX_NAME_LENGTH] for name in missed], limit=8)
        lines.append(f"Warning: on the {split} images the model never gets {names} right.")
    return lines


def confusion_cells(scores: Mapping[str, Any]) -> list[list[int]]:
    """The true class's number, the predicted one's and the count, wherever that is above 0.

    A summary has a dense matrix for few classes, and these very cells for many.
    """
    cells = []
    for actual, counts in enumerate(scores.get("confusion_matrix") or []):
        for predicted, count in enumerate(counts):
            if count:
                cells.append([actual, predicted, count])
    return cells or list(scores.get("confusion_pairs") or [])


UPDATE_HEADER = ("Images", "Classes", "Mean over them")


def update_sentences(summary: Mapping[str, Any]) -> list[str]:
    """What an update changed, and what it could not measure."""
    update = summary["update"]
    added = names_text(update["new_classes"], _MAX_CLASSES_NAMED)
    change = f"adds {added}" if added else "adds no class"
    if update["has_old_images"] and update.get("has_names"):
        basis = "It has learned from all the labels so far, and from the classes' names."
    elif update["has_old_images"]:
        basis = "It was trained on the old images and the new."
    else:
        basis = (
            "The old images were gone, so its body is unchanged, and their stored features took "
            "their place in fitting and validating its head."
        )
    sentences = [
        f"This update of the model '{update['parent']}' keeps its "
        f"{counted(len(update['old_classes']), 'class')} and {change}. {basis}"
    ]
    if not update["validation"]:
        sentences.append("With one label a class, no image could be held out to score it.")
    for split in ("validation", "test"):
        if update[split] and update[split]["unmeasured"]:
            names = names_text(update[split]["unmeasured"], _MAX_CLASSES_NAMED)
            sentences.append(f"No {split} image measures {names}.")
    return sentences


def update_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    """The old and the new classes apart, under UPDATE_HEADER."""
    update = summary["update"]
    rows = []
    for split in ("validation", "test"):
        for age in ("old", "new"):
            if update[split] and update[f"{age}_classes"]:
                means = update[split][age].items()
                texts = [f"{metric_title(name)} {metric_text(name, mean)}" for name, mean in means]
                classes = f"{len(update[f'{age}_classes']):,} {age}"
                rows.append([split, classes, ", ".join(texts) or "not measured"])
    return rows


def distillation_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    """Rows of a title, the teacher's figure and the student's."""
    distillation = summary["distillation"]
    teacher = distillation["teacher"]
    student_figures = _model_figures(distillation["student"])
    rows = []
    for title, teacher_figure in _model_figures(teacher).items():
        rows.append([title, teacher_figure, student_figures[title]])

    for split in ("validation", "test"):
        if not teacher.get(split) or distillation.get("has_no_labels"):
            continue
        for metric in summary["metrics"]:
            title = f"{split.capitalize()} {metric_title(metric)}"
            if split in distillation["flattered"]:
                title += " (optimistic: the teacher was trained on these)"
            teacher_score = metric_text(metric, teacher[split].get(metric))
            student_score = metric_text(metric, summary[split].get(metric))
            rows.append([title, teacher_score, student_score])
    return rows


def _model_figures(model: Mapping[str, Any]) -> dict[str, str]:
    return {
        "Model": str(model["model"]),
        "Input": "{} x {} px".format(*model["image_size"]),
        "Parameters": f"{model['parameters']:,}",
        "Size": decimal(model["bytes"]),
        "Latency (PyTorch, CPU)": f"{model['latency_ms']:.1f} ms",
    }
