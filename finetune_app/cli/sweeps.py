"""Hydra's `--multirun`: what a sweep needs before its first job, and its table after the last."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from finetune_app.core import terminal
from finetune_app.core.config import Config
from finetune_app.core.errors import UserError
from finetune_app.core.files import write_text
from finetune_app.core.launchers import speaks_for_all
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.secrets import hidden_in_text
from finetune_app.tracking.wording import metric_text, metric_title

# In the sweep's folder, where other nodes can read a job's orders and its logs are kept.
_SUBMITIT = {"submitit_folder": "${sweep_dir:${run.dir}}/submitit/%j"}
# What replaces the defaults of Hydra's plugins. The user's own values still come first.
_LAUNCHER_DEFAULTS: dict[str, Any] = {
    "submitit_local": _SUBMITIT | {"timeout_min": 365 * 24 * 60},  # else a job ends after an hour
    "submitit_slurm": {
        **_SUBMITIT,
        "gpus_per_node": 1,
        "cpus_per_task": 8,  # for decoding
        "timeout_min": 24 * 60,
        "max_num_timeout": 30,  # a job that runs out of time is queued again, and resumes
    },
}
# With a seed, the same command draws the same values, and so finds its finished jobs.
_SAMPLER_DEFAULTS = {name: {"seed": 0} for name in ("tpe", "random", "cmaes", "nsgaii", "motpe")}


def set_plugin_defaults() -> None:
    Plugins.instance()  # which makes the installed ones store their configs
    store = ConfigStore.instance()
    groups = {"hydra/launcher": _LAUNCHER_DEFAULTS, "hydra/sweeper/sampler": _SAMPLER_DEFAULTS}
    for group, options in groups.items():
        for name, defaults in options.items():
            path = f"{group}/{name}.yaml"
            if store.get_type(path) == ObjectType.CONFIG:
                stored = store.load(path)
                node = OmegaConf.merge(stored.node, defaults)
                store.store(name, node, group, stored.package, stored.provider)


@dataclass(frozen=True)
class SweepJob:
    number: int
    overrides: Sequence[str]
    notes: Path
    id: str  # the launcher's

    @classmethod
    def of(cls, settings: Any) -> "SweepJob":
        """From the job's `hydra` section."""
        return cls(
            settings.job.num, settings.overrides.task, _notes_folder(settings), str(settings.job.id)
        )

    def leave_note(self, folder: RunFolder) -> None:
        """For the table. In a file, as a launcher may run the job on another machine."""
        overrides = list(map(hidden_in_text, self.overrides))
        note = {"folder": str(folder.path), "overrides": overrides, "id": self.id}
        write_text(self.notes / f"{self.number:09}.job", json.dumps(note))


class ShowTable(Callback):
    """conf/config.yaml names it, and Hydra calls it in the process that started the jobs."""

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        if not speaks_for_all():
            return
        folder = _notes_folder(config.hydra)
        note_files = sorted(folder.glob("*.job"))
        notes = [json.loads(path.read_text()) for path in note_files]
        # submitit's pickles hold the command, and with it any secret.
        pickles = [path for note in notes for path in (folder / note["id"]).glob("*.pkl")]
        for path in note_files + pickles:
            path.unlink()
        if notes:
            _show_jobs(notes)


def _notes_folder(settings: Any) -> Path:
    """One that the jobs share with the process that started them."""
    submitit_folder = OmegaConf.select(settings, "launcher.submitit_folder")
    return Path(submitit_folder.partition("%")[0] if submitit_folder else settings.sweep.dir)


@contextmanager
def explaining_submitit_errors() -> Iterator[None]:
    """It raises when Slurm refuses a job, or ends one."""
    try:
        yield
    except RuntimeError as error:
        if not type(error).__module__.startswith("submitit."):
            raise
        raise UserError(
            f"submitit cannot run the jobs: {str(error).strip()}\nThe keys of hydra.launcher say "
            "what a job asks for. Without GPUs, set hydra.launcher.gpus_per_node=null."
        ) from error


def check_direction(sweeper: DictConfig, config: Config) -> None:
    """Optuna minimises unless it is told otherwise, and would search for the worst accuracy."""
    direction = OmegaConf.select(sweeper, "direction")
    if direction is None:
        return
    from finetune_app.tasks.registry import task_type

    lower_is_better = task_type(config.task.name).is_error(config.train.select)
    wanted = "minimize" if lower_is_better else "maximize"
    if getattr(direction, "name", direction) != wanted:  # an enum or a string
        better = "lower" if lower_is_better else "higher"
        raise UserError(
            f"A job returns a score that is better when {better}, so "
            f"set hydra.sweeper.direction={wanted}."
        )


def _show_jobs(notes: list[dict[str, Any]]) -> None:
    from finetune_app.report.runs import RunView, score_columns, unfair_comparisons, verdict

    runs = [RunView.read(RunFolder(Path(note["folder"]))) for note in notes]
    common_overrides = set.intersection(*(set(note["overrides"]) for note in notes))
    columns = score_columns(runs)
    rows = []
    for run, note in zip(runs, notes, strict=True):
        swept = [override for override in note["overrides"] if override not in common_overrides]
        row = [run.name, " ".join(swept)]
        for split, metric in columns:
            scores = run.summary.get(split) or {}
            row.append(metric_text(metric, scores.get(metric)))
        row.append(f"{run.summary['seconds']:.1f}")
        rows.append(row)
    titles = [f"{split.capitalize()} {metric_title(metric)}" for split, metric in columns]
    terminal.show_table(["Run", "Settings", *titles, "Seconds"], rows)

    conclusion = verdict(runs)
    if conclusion:
        terminal.say(conclusion)
    for warning in unfair_comparisons(runs):
        terminal.say(f"Warning: {warning}")
    sweep_dir = shlex.quote(str(runs[0].folder.path.parent))
    terminal.say(f"To compare them: finetune-app report {sweep_dir}")
