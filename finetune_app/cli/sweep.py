"""The table that ends a sweep."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from finetune_app.runtime import terminal
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.tracking.wording import metric_text, metric_title


def show_sweep(jobs: Mapping[Path, Sequence[str]]) -> None:
    """`jobs` has each finished run's folder and overrides."""
    from finetune_app.report.comparison import all_metrics, unfair_comparisons
    from finetune_app.report.run_view import RunView

    runs = [RunView.read(RunFolder(path)) for path in jobs]
    shared = set.intersection(*(set(overrides) for overrides in jobs.values()))
    metrics = all_metrics(runs)
    terminal.show_table(
        ["Run", "Settings", *(f"Validation {metric_title(m)}" for m in metrics), "Seconds"],
        [
            [
                run.name,
                " ".join(override for override in overrides if override not in shared),
                *(metric_text(m, run.summary["validation"].get(m)) for m in metrics),
                f"{run.summary['seconds']:.1f}",
            ]
            for run, overrides in zip(runs, jobs.values(), strict=True)
        ],
    )
    for sentence in unfair_comparisons(runs):
        terminal.say(f"Warning: {sentence}")
    sweep = shlex.quote(str(runs[0].folder.path.parent))
    terminal.say(f"To compare them: finetune-app report {sweep}")
