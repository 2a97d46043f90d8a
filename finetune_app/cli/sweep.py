"""What a sweep's command learns of its jobs, and the table that ends it."""

import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from finetune_app.config import Config
from finetune_app.runtime import terminal
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.tracking.wording import metric_text, metric_title


def check_direction(direction: str, config: Config) -> None:
    """Optuna minimises unless it is told otherwise, and would search for the worst accuracy."""
    from finetune_app.tasks.registry import task_class

    is_error = task_class(config.task.name).is_error(config.train.select)
    wanted = "minimize" if is_error else "maximize"
    if direction != wanted:
        raise UserError(
            f"A job returns a score that is better when {'lower' if is_error else 'higher'}, so "
            f"set hydra.sweeper.direction={wanted}."
        )


def note_job(notes: Path, job: int, folder: Path, overrides: Sequence[str]) -> None:
    """In a file, as a launcher may run the job in another process."""
    with suppress(FileNotFoundError):  # or on another machine, which has no such folder
        (notes / f"{job:09}.job").write_text(json.dumps([str(folder), *overrides]))


def show_sweep(notes: Path) -> None:
    jobs = [json.loads(path.read_text()) for path in sorted(notes.glob("*.job"))]
    if not jobs:
        return
    from finetune_app.report import comparison
    from finetune_app.report.run_view import RunView

    runs = [RunView.read(RunFolder(Path(folder))) for folder, *_ in jobs]
    shared = set.intersection(*(set(overrides) for _, *overrides in jobs))
    columns = comparison.score_columns(runs)
    titles = [f"{split.capitalize()} {metric_title(metric)}" for split, metric in columns]
    rows = []
    for run, (_, *overrides) in zip(runs, jobs, strict=True):
        settings = " ".join(override for override in overrides if override not in shared)
        scores = [metric_text(m, (run.summary.get(split) or {}).get(m)) for split, m in columns]
        rows.append([run.name, settings, *scores, f"{run.summary['seconds']:.1f}"])
    terminal.show_table(["Run", "Settings", *titles, "Seconds"], rows)
    if verdict := comparison.verdict(runs):
        terminal.say(verdict)
    for sentence in comparison.unfair_comparisons(runs):
        terminal.say(f"Warning: {sentence}")
    sweep = shlex.quote(str(runs[0].folder.path.parent))
    terminal.say(f"To compare them: finetune-app report {sweep}")
