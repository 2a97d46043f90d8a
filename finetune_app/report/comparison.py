"""What sets several runs apart: their settings, their scores and the images behind those."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from finetune_app.checkpoint.migrate import read_configs
from finetune_app.config import flatten
from finetune_app.data.fingerprint import split_digest
from finetune_app.data.samples import TEST, VALIDATION
from finetune_app.report.run_view import RunView
from finetune_app.runtime.files import read_record


def all_metrics(runs: Sequence[RunView]) -> list[str]:
    return list(dict.fromkeys(metric for run in runs for metric in run.metrics))


def differing_settings(runs: Sequence[RunView]) -> dict[str, list[Any]]:
    """Each run's value, for the keys on which they do not all agree."""
    configs = [
        flatten(asdict(read_configs(run.folder).plan)) if run.folder.config.exists() else {}
        for run in runs
    ]
    keys = dict.fromkeys(key for config in configs for key in config if key != "run.dir")
    values = {key: [config.get(key) for config in configs] for key in keys}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}


def unfair_comparisons(runs: Sequence[RunView]) -> list[str]:
    """A sentence for each split whose images or labels are not the same in all runs."""
    stored = [run for run in runs if run.folder.dataset.exists()]
    fingerprints = [read_record(run.folder.dataset)["images"] for run in stored]
    sentences = []
    for split in (VALIDATION, TEST):
        groups: dict[str, list[str]] = {}
        for run, fingerprint in zip(stored, fingerprints, strict=True):
            if split == VALIDATION or run.summary.get(split):
                groups.setdefault(split_digest(fingerprint, split), []).append(run.name)
        if len(groups) > 1:
            sets = "; ".join(", ".join(names) for names in groups.values())
            sentences.append(
                f"These runs were scored on different images or labels, so their {split} scores "
                f"cannot be compared. There are {len(groups)} {split} sets: {sets}."
            )
    return sentences
