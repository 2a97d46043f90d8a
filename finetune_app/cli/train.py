"""Launch training, for the commands `train` and `resume`, `-m finetune_app` and train.py.

Hydra turns the command into one job, or several for a sweep. Each job joins the other ranks,
settles on a run folder and calls `run_training`. torch is imported only once a config has passed
its checks.
"""

import gc
import json
import os
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from finetune_app.cli.compose import CONF, explaining_config_errors, quote_overrides, to_config
from finetune_app.cli.resume import enter_run, run_named_alone
from finetune_app.core import terminal
from finetune_app.core.config import Config
from finetune_app.core.errors import Interrupted, UserError, explain
from finetune_app.core.imports import loading_libraries
from finetune_app.core.migrate import read_summary
from finetune_app.core.run_folder import RunFolder, fresh_path
from finetune_app.tracking.wording import metric_text, metric_title

if TYPE_CHECKING:
    from finetune_app.core.world import World

# torchrun ends all ranks when one exits, so a failing rank gives the one that speaks time to print.
_WAIT_SECONDS_AFTER_JOINING = 0.5
_WAIT_SECONDS_BEFORE_JOINING = 20


def train() -> None:
    """Takes its overrides from sys.argv, as Hydra does."""
    overrides = sys.argv[1:]
    existing_run = run_named_alone(overrides)
    if existing_run:
        resume(existing_run, overrides)
        return

    with _launching() as command:
        os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints each error itself, on every rank
        sys.argv[1:] = quote_overrides(overrides)
        scratch = str(command.scratch)  # Hydra insists on a folder for its own notes on a sweep
        OmegaConf.register_new_resolver("scratch_dir", lambda: scratch, replace=True)
        hydra_main = hydra.main(str(CONF), "config", version_base="1.3")(command.hydra_job)
        with explaining_config_errors():
            hydra_main()


def resume(folder: Path, overrides: Sequence[str], trust_code: bool = False) -> None:
    with _launching() as command:
        try:
            command.run(enter_run(folder, overrides, trust_code))
        except Exception as error:
            command.fail(error)


@dataclass(frozen=True)
class _SweepJob:
    number: int
    overrides: Sequence[str]


class _Command:
    """What the jobs of one command share. A parallel launcher gives each job a copy of it."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.world: World | None = None
        self._started = time.time() - time.process_time()  # so far, Python has only imported
        self._fresh_path = fresh_path()

    def hydra_job(self, composed: DictConfig) -> float | None:
        """Hydra calls this for each job, and hands the score to its sweeper."""
        settings = HydraConfig.get()
        try:
            config = to_config(composed)
            sweep_job = None
            if settings.mode == RunMode.MULTIRUN:
                _check_direction(settings.sweeper, config)
                sweep_job = _SweepJob(settings.job.num, settings.overrides.task)
            return self.run(config, sweep_job)
        except Exception as error:
            # Exits even within a sweep: the ranks may no longer be in step with each other.
            self.fail(error)

    def run(self, config: Config, sweep_job: _SweepJob | None = None) -> float | None:
        """Train one job, and return its validation score."""
        if self.world is None:
            self.world = _import_torch_and_join()
        world = self.world
        from finetune_app.run.train import run_training

        # Every rank must get the same folder, and the same one again after a restart.
        launch_dir = Path(config.run.dir or world.remembered("run.dir", self._fresh_path))
        if sweep_job:
            run_dir = launch_dir / str(sweep_job.number)
            config = config.with_values({"tracker.group": config.tracker.group or launch_dir.name})
            started = None  # the job may have waited in a queue
        else:
            run_dir = launch_dir
            started = self._started
        config = config.with_values({"run.dir": str(run_dir)})

        try:
            run_training(config, world, started)
        except Interrupted:
            _exit_interrupted(launch_dir, world, is_sweep=sweep_job is not None)

        folder = RunFolder(run_dir.expanduser())
        if sweep_job and world.is_main:
            _note_sweep_job(self.scratch, sweep_job, folder)
        gc.collect()  # FSDP's reference cycles would hold this model during a sweep's next job
        summary = world.on_main(lambda: read_summary(folder))
        validation = summary["validation"] or {}
        return validation.get(summary["select"])

    def fail(self, error: Exception) -> NoReturn:
        """Exit with one message, however many ranks there are."""
        if self.world:
            self.world.announce_failure(explain(error))
            if self.world.size > 1:
                time.sleep(_WAIT_SECONDS_AFTER_JOINING)
                os._exit(1)  # an orderly exit would wait for collectives that never finish
        elif os.environ.get("LOCAL_RANK", "0") == "0":
            terminal.show_failure(explain(error))
        else:
            time.sleep(_WAIT_SECONDS_BEFORE_JOINING)
        sys.exit(1)


@contextmanager
def _launching() -> Iterator[_Command]:
    """Wraps all jobs of a command. At their end it shows any sweep and leaves the other ranks."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    with tempfile.TemporaryDirectory() as scratch:
        command = _Command(Path(scratch))
        try:
            yield command
        except UserError as error:
            command.fail(error)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        _show_sweep(command.scratch)
    if command.world:
        command.world.leave()


def _import_torch_and_join() -> "World":
    with loading_libraries():
        import_module("timm")
        import_module("finetune_app.run.train")
    from finetune_app.core.world import join_world

    return join_world()


def _exit_interrupted(launch_dir: Path, world: "World", is_sweep: bool) -> NoReturn:
    if is_sweep or world.size > 1:
        advice = f"run the same command with {shlex.quote(f'run.dir={launch_dir}')}"
    else:
        advice = f"run: finetune-app resume {shlex.quote(str(launch_dir))}"
    if world.is_main:
        terminal.say(f"Interrupted. To resume, {advice}")
    world.barrier()  # torchrun ends every rank as soon as one has gone
    sys.exit(128 + (world.stop_signal or signal.SIGTERM))


def _check_direction(sweeper: DictConfig, config: Config) -> None:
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


def _note_sweep_job(scratch: Path, job: _SweepJob, folder: RunFolder) -> None:
    """In a file, as a launcher may run the job in another process."""
    note = {"folder": str(folder.path), "overrides": list(job.overrides)}
    with suppress(FileNotFoundError):  # or on another machine, which has no such folder
        (scratch / f"{job.number:09}.job").write_text(json.dumps(note))


def _show_sweep(scratch: Path) -> None:
    """A table with a row for each job that left a note."""
    notes = [json.loads(path.read_text()) for path in sorted(scratch.glob("*.job"))]
    if not notes:
        return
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
