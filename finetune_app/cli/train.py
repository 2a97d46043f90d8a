"""Launch training, for the commands `train` and `resume`, `-m finetune_app` and train.py.

Hydra turns the command into one job, or several for a sweep. Each job joins the other ranks,
settles on a run folder and calls `run_training`. torch is imported only once a config has passed
its checks.
"""

import gc
import os
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from finetune_app.cli.compose import CONF, explaining_config_errors, quote_overrides, to_config
from finetune_app.cli.flags import as_overrides
from finetune_app.cli.resume import enter_run, run_named_alone
from finetune_app.cli.sweeps import (
    SweepJob,
    check_direction,
    explaining_submitit_errors,
    set_plugin_defaults,
)
from finetune_app.core import launchers, terminal
from finetune_app.core.config import Config, flatten
from finetune_app.core.config.stored import may_change
from finetune_app.core.errors import Interrupted, UserError, explain
from finetune_app.core.imports import loading_libraries
from finetune_app.core.migrate import read_summary
from finetune_app.core.run_folder import RunFolder, fresh_path

if TYPE_CHECKING:
    from finetune_app.core.world import World

# torchrun ends all ranks when one exits, so a failing rank gives the one that speaks time to print.
_WAIT_SECONDS_AFTER_JOINING = 0.5
_WAIT_SECONDS_BEFORE_JOINING = 20


def train() -> None:
    """Takes its overrides from sys.argv, as Hydra does."""
    overrides = as_overrides(sys.argv[1:])
    existing_run = run_named_alone(overrides)
    if existing_run:
        resume(existing_run, overrides)
        return

    # Hydra insists on a folder for its own notes on a sweep.
    with _launching() as command, tempfile.TemporaryDirectory() as scratch:
        os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints each error itself, on every rank
        sys.argv[1:] = quote_overrides(overrides)
        OmegaConf.register_new_resolver("scratch_dir", lambda: scratch, replace=True)
        OmegaConf.register_new_resolver("sweep_dir", command.sweep_dir, replace=True)
        set_plugin_defaults()
        hydra_main = hydra.main(str(CONF), "config", version_base="1.3")(command.hydra_job)
        with explaining_config_errors(), explaining_submitit_errors():
            hydra_main()


def resume(folder: Path, overrides: Sequence[str], trust_code: bool = False) -> None:
    with _launching() as command:
        try:
            command.run(enter_run(folder, overrides, trust_code))
        except Exception as error:
            command.fail(error)


class _Command:
    """What the jobs of one command share. A parallel launcher gives each job a copy of it."""

    def __init__(self) -> None:
        self.world: World | None = None
        self._started = time.time() - time.process_time()  # so far, Python has only imported
        self._fresh_path = fresh_path()
        self._gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._wandb_id = os.environ.get("WANDB_RUN_ID")

    def sweep_dir(self, run_dir: str | None) -> str:
        return str(Path(run_dir or self._fresh_path).expanduser().absolute())

    def hydra_job(self, composed: DictConfig) -> float | None:
        """Hydra calls this for each job, and hands the score to its sweeper."""
        settings = HydraConfig.get()
        try:
            config = to_config(composed)
            sweep_job = None
            if settings.mode == RunMode.MULTIRUN:
                check_direction(settings.sweeper, config)
                sweep_job = SweepJob.of(settings)
                self._enter_sweep_job(sweep_job)
            return self.run(config, sweep_job)
        except Exception as error:
            is_alone = not (launchers.launched_task() or "RANK" in os.environ)
            if is_alone and "SUBMITIT_EXECUTOR" in os.environ:
                # After an exit, the command that waits for this job might never hear of it.
                raise UserError(f"Job {settings.job.num} failed: {explain(error)}") from None
            # Exits even within a sweep: the ranks may no longer be in step with each other.
            self.fail(error)

    def run(self, config: Config, sweep_job: SweepJob | None = None) -> float | None:
        """Train one job, and return its validation score."""
        if self.world is None:
            self.world = _import_torch_and_join(gpu=sweep_job.number if sweep_job else 0)
        world = self.world
        _require_one_request(config, world)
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
            sweep_job.leave_note(folder)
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
        elif launchers.speaks_for_all():
            terminal.show_failure(explain(error))
        else:
            time.sleep(_WAIT_SECONDS_BEFORE_JOINING)
        sys.exit(1)

    def _enter_sweep_job(self, job: SweepJob) -> None:
        launchers.restore_gpus(self._gpus)
        if self._wandb_id:  # or all jobs would log to one W&B run
            os.environ["WANDB_RUN_ID"] = f"{self._wandb_id}-{job.number}"


@contextmanager
def _launching() -> Iterator[_Command]:
    """Wraps all jobs of a command. At their end it leaves the other ranks."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    command = _Command()
    try:
        yield command
    except UserError as error:
        command.fail(error)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    if command.world:
        command.world.leave()


def _import_torch_and_join(gpu: int) -> "World":
    with loading_libraries():
        import_module("timm")
        import_module("finetune_app.run.train")
    from finetune_app.core.world import join_world

    return join_world(gpu)


def _exit_interrupted(launch_dir: Path, world: "World", is_sweep: bool) -> NoReturn:
    if is_sweep or world.size > 1:
        advice = f"run the same command with {shlex.quote(f'run.dir={launch_dir}')}"
    else:
        advice = f"run: finetune-app resume {shlex.quote(str(launch_dir))}"
    if world.is_main:
        terminal.say(f"Interrupted. To resume, {advice}")
    world.barrier()  # torchrun ends every rank as soon as one has gone
    sys.exit(128 + (world.stop_signal or signal.SIGTERM))


def _require_one_request(config: Config, world: "World") -> None:
    """Tasks that were meant as separate runs, each with its own seed, would train one."""
    requests = world.gather(flatten(asdict(config)))
    for key, value in requests[0].items():
        must_agree = key == "run.dir" or not may_change(key)
        if must_agree and any(request.get(key) != value for request in requests):
            raise UserError(
                f"These {world.size} processes train one run, but they differ in {key}. For "
                "separate runs, start each on its own, as with a job array."
            )
