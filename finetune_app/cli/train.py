"""Launch training: train.py, `-m finetune_app`, and the commands `train` and `resume`."""

import gc
import json
import os
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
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
from finetune_app.core.files import read_record
from finetune_app.core.run_folder import RunFolder, fresh_path
from finetune_app.core.terminal import show_failure
from finetune_app.tracking.wording import metric_text, metric_title

# What a sweep's command learns of its jobs, and the table that ends it.


def check_direction(direction: str, config: Config) -> None:
    """Optuna minimises unless it is told otherwise, and would search for the worst accuracy."""
    from finetune_app.tasks.registry import task_type

    is_error = task_type(config.task.name).is_error(config.train.select)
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
    from finetune_app.report import runs as comparison
    from finetune_app.report.runs import RunView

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


# Launch training: train.py, `-m finetune_app`, and the commands `train` and `resume`.


if TYPE_CHECKING:
    from finetune_app.core.world import World


def train() -> None:
    """Takes its overrides from sys.argv, as Hydra does."""
    if folder := run_named_alone(sys.argv[1:]):
        resume(folder, sys.argv[1:])
    else:
        with _launching() as launch:
            _start_with_hydra(launch)


def resume(folder: Path, overrides: Sequence[str], trust_code: bool = False) -> None:
    with _launching() as launch:
        launch.run_job(lambda: enter_run(folder, overrides, trust_code))


@contextmanager
def _launching() -> Iterator["_Launch"]:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    with tempfile.TemporaryDirectory() as scratch:
        launch = _Launch(Path(scratch))
        try:
            yield launch
        except UserError as error:
            launch.fail(error)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        show_sweep(launch.scratch)
    if launch.world:
        launch.world.leave()


def _start_with_hydra(launch: "_Launch") -> None:
    def run_job(composed: DictConfig) -> float | None:
        own = HydraConfig.get()
        job = own.job.num if own.mode == RunMode.MULTIRUN else None
        direction = None if job is None else OmegaConf.select(own.sweeper, "direction")

        def read_config() -> Config:
            config = to_config(composed)
            if direction is not None:
                check_direction(getattr(direction, "name", direction), config)
            return config

        return launch.run_job(read_config, job, own.overrides.task)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints each error itself, once for each rank
    sys.argv[1:] = quote_overrides(sys.argv[1:])
    scratch = str(launch.scratch)  # Hydra insists on a folder for its own notes on a sweep
    OmegaConf.register_new_resolver("scratch_dir", lambda: scratch, replace=True)
    with explaining_config_errors():
        hydra.main(str(CONF), "config", version_base="1.3")(run_job)()


class _Launch:
    """The jobs of one command. A parallel launcher gives each job a copy of it."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.world: World | None = None
        self._started = time.time() - time.process_time()  # so far, Python has only imported
        self._fresh_path = fresh_path()

    def run_job(
        self, read_config: Callable[[], Config], job: int | None = None, swept: Sequence[str] = ()
    ) -> float | None:
        """A job in a sweep has a number and overrides. Returns the score for a sweeper."""
        try:
            config = read_config()
            started = self._started if job is None else None  # a job may have waited in a queue
            world = self.world = self.world or _start()
            from finetune_app.run.train import run_training

            folder, config = _place(config, world, job, self._fresh_path)
            try:
                run_training(config, world, started)
            except Interrupted:
                if world.is_main:
                    terminal.say(f"Interrupted. To resume, {_how_to_resume(folder, world, job)}")
                world.barrier()  # torchrun ends every rank as soon as one has gone
                sys.exit(128 + (world.stop_signal or signal.SIGTERM))
            own = RunFolder(Path(str(config.run.dir)).expanduser())
            if job is not None and world.is_main:
                note_job(self.scratch, job, own.path, swept)
            gc.collect()  # FSDP's reference cycles would hold this model during a sweep's next job
            summary = world.on_main(lambda: read_record(own.summary))
            score: float | None = (summary["validation"] or {}).get(summary.get("select"))
            return score
        except Exception as error:
            # Exits even within a sweep: the ranks may no longer be in step with each other.
            self.fail(error)

    def fail(self, error: Exception) -> NoReturn:
        # torchrun ends all ranks when one exits, so the silent ones wait for the one that speaks.
        if self.world:
            self.world.announce_failure(explain(error))
            if self.world.size > 1:
                time.sleep(0.5)
                os._exit(1)  # an orderly exit would wait for collectives that never finish
        elif os.environ.get("LOCAL_RANK", "0") == "0":
            show_failure(explain(error))
        else:
            time.sleep(20)
        sys.exit(1)


def _start() -> "World":
    # Collecting garbage while torch and timm load costs a quarter of their import time.
    gc.disable()
    for module in ("timm", "finetune_app.run.train"):
        import_module(module)
    gc.freeze()
    gc.enable()
    from finetune_app.core.launch import join_world

    return join_world()


def _place(config: Config, world: "World", job: int | None, fresh: str) -> tuple[Path, Config]:
    """Give every rank the same run folder, and the same one again after a restart.

    Returns the `run.dir` that resumes this launch, which for a sweep holds all of its jobs.
    """
    folder = Path(config.run.dir or world.remembered("run.dir", fresh))
    if job is None:
        return folder, config.with_values({"run.dir": str(folder)})
    group = config.tracker.group or folder.name
    return folder, config.with_values({"run.dir": str(folder / str(job)), "tracker.group": group})


def _how_to_resume(folder: Path, world: "World", job: int | None) -> str:
    if job is None and world.size == 1:
        return f"run: finetune-app resume {shlex.quote(str(folder))}"
    return f"run the same command with {shlex.quote(f'run.dir={folder}')}"
