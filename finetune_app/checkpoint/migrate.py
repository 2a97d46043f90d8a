"""Bring the record of a checkpoint from an earlier format up to date."""

from typing import Any


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 knew accuracy alone. Its tensors need no change: it just stored frozen ones too."""
    if record["format_version"] == 1:
        progress = record["progress"]
        if best := progress["best"]:
            best["goodness"] = best.pop("accuracy")
        for phase in progress["phases"]:
            phase["score"] = phase["accuracy"]
    return record
