"""A run's events and summary, under the names that W&B shows."""

from collections.abc import Sequence
from typing import Any

from finetune_app.runtime.run_folder import Event
from finetune_app.tracking.confusion import confusion_cells
from finetune_app.tracking.distillation import side_by_side

# For each kind of event: its fields, and their names in W&B.
_NAMES = {
    "train": {
        "loss": "train/loss",
        "grad_norm": "train/grad_norm",
        "images_per_second": "train/images_per_second",
        "phase": "phase",
        "trainable_parameters": "trainable_parameters",
    },
    "phase": {
        "index": "phase",
        "name": "phase_start",
        "trainable_parameters": "trainable_parameters",
    },
    "skipped": {"in_a_row": "train/skipped_in_a_row"},
    "audit": {"passed": "audit/passed"},
    "decision": {field: f"decision/{field}" for field in ("question", "choice", "reason")},
}
# Every other number in a validation is a score.
_NOT_SCORES = ("step", "time", "number", "phase", "epoch", "samples", "seconds")
_MOST_ROWS = 10_000  # W&B cuts a run's table there


def event_row(event: Event) -> dict[str, Any]:
    """Empty for an event that W&B does not show."""
    row = {name: event.get(field) for field, name in _NAMES.get(event["event"], {}).items()}
    if event["event"] == "validation":
        scores = (key for key, value in event.items() if isinstance(value, int | float))
        row = {f"validation/{key}": event[key] for key in scores if key not in _NOT_SCORES}
    for field in ("lr", "moved"):
        row |= {f"{field}/{stage}": value for stage, value in event.get(field, {}).items()}
    row.pop("moved/head", None)  # a new head starts as noise
    return row and {"step": event["step"], **row}


def results_row(summary: dict[str, Any], decisions: Sequence[Event]) -> dict[str, Any]:
    row: dict[str, Any] = {"step": summary["steps"]}
    for split, prefix in (("validation", "best"), ("test", "test")):
        if scores := summary[split]:
            found = _split_results(scores, summary["metrics"], summary["classes"])
            row |= {f"{prefix}/{name}": value for name, value in found.items()}
            for column, own in scores.get("outputs", {}).items():
                found = _split_results(own, (), own["classes"])
                row |= {f"{prefix}/{column}/{name}": value for name, value in found.items()}
    if "cross_validation" in summary:  # under a sweep's agent, the folds have no runs of their own
        keys = "fold", "samples", *summary["metrics"]
        folds = summary["cross_validation"]["folds"]
        row["folds"] = _table([{key: fold[key] for key in keys} for fold in folds])
    if "distillation" in summary:
        columns = ("figure", "teacher", "student")
        row["distillation"] = _table(
            [dict(zip(columns, r, strict=True)) for r in side_by_side(summary)]
        )
    if decisions:
        asked = [{key: event[key] for key in ("step", "question", "choice")} for event in decisions]
        pairs = list(zip(asked, decisions, strict=True))
        row["decisions"] = _table([known | {"reason": event["reason"]} for known, event in pairs])
        row["evidence"] = _table([known | r for known, event in pairs for r in event["evidence"]])
    return row


def _split_results(
    scores: dict[str, Any], metrics: Sequence[str], classes: Sequence[str]
) -> dict[str, Any]:
    import wandb

    found = {metric: scores[metric] for metric in metrics}
    for metric, (low, high) in scores.get("interval", {}).items():
        baseline = scores["baseline"][metric]
        found |= {f"{metric}_low": low, f"{metric}_high": high, f"{metric}_baseline": baseline}
    for name, column in (("per_class", "class"), ("per_target", "target")):
        if scores.get(name):
            found[name] = _table([{column: key, **row} for key, row in scores[name].items()])
    if cells := sorted(confusion_cells(scores), key=lambda cell: -cell[2]):
        columns = ("Actual", "Predicted", "nPredictions")
        named = [dict(zip(columns, (classes[a], classes[p], n), strict=True)) for a, p, n in cells]
        found["confusion_matrix"] = wandb.plot_table(
            "wandb/confusion_matrix/v1", _table(named), {column: column for column in columns}
        )
    if "pairs" in scores:
        found["predictions"] = _table(
            [
                {"target": name, "label": label, "predicted": predicted}
                for name, pairs in scores["pairs"].items()
                for label, predicted in pairs
            ]
        )
    return found


def _table(rows: Sequence[dict[str, Any]]) -> Any:
    import wandb

    columns: list[Any] = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[row.get(column) for column in columns] for row in rows[:_MOST_ROWS]]
    return wandb.Table(columns, cells, allow_mixed_types=True)
