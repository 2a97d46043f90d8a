"""The Hydra entry behind train.py and `-m finetune_app`."""

import gc
import os
import shlex
import signal
import sys
import tempfile
import time
import uuid
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from finetune_app.cli.composing import CONF, explaining_config_errors, to_config
from finetune_app.cli.overrides import quote_overrides
from finetune_app.config import Config
from finetune_app.runtime import terminal
from finetune_app.runtime.errors import Interrupted, UserError, explain

if TYPE_CHECKING:
    from finetune_app.runtime.world import World


def train() -> None:
    sys.path.append(os.getcwd())  # for a `_target_` in the user's own file
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints each error itself, once for each rank
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    launch = _Launch()
    # Hydra insists on a folder for its own notes on a sweep.
    with tempfile.TemporaryDirectory() as scratch:
        OmegaConf.register_new_resolver("scratch_dir", lambda: scratch)
        try:
            sys.argv[1:] = quote_overrides(sys.argv[1:])
            with explaining_config_errors():
                hydra.main(str(CONF), "config", version_base="1.3")(launch.run_job)()
        except UserError as error:
            launch.fail(error)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
    launch.close()


class _Launch:
    """The jobs of one command: one, or several under --multirun."""

    def __init__(self) -> None:
        self._world: World | None = None

    def run_job(self, composed: DictConfig) -> None:
        try:
            config = to_config(composed)
            world = self._world = self._world or _start()
            from finetune_app.run.train import run_training

            folder = _place(config, world)
            try:
                run_training(config, world)
            except Interrupted:
                if world.is_main:
                    again = shlex.quote(f"run.dir={folder}")
                    terminal.say(f"Interrupted. To resume, run the same command with {again}")
                world.barrier()  # torchrun ends every rank as soon as one has gone
                sys.exit(128 + (world.stop_signal or signal.SIGTERM))
            gc.collect()  # FSDP's reference cycles would hold this model during a sweep's next job
        except Exception as error:
            # Exits even within a sweep: the ranks may no longer be in step with each other.
            self.fail(error)

    def fail(self, error: Exception) -> NoReturn:
        # torchrun ends all ranks when one exits, so the silent ones wait for the one that speaks.
        if self._world:
            self._world.announce_failure(explain(error))
            if self._world.size > 1:
                time.sleep(0.5)
                os._exit(1)  # an orderly exit would wait for collectives that never finish
        elif os.environ.get("LOCAL_RANK", "0") == "0":
            terminal.say(f"Error: {explain(error)}", stderr=True)
        else:
            time.sleep(20)
        sys.exit(1)

    def close(self) -> None:
        if self._world:
            self._world.leave()


def _start() -> "World":
    # Collecting garbage while torch and timm load costs a quarter of their import time.
    gc.disable()
    for module in ("timm", "finetune_app.run.train"):
        import_module(module)
    gc.freeze()
    gc.enable()
    from finetune_app.runtime.launch import join_world

    return join_world()


def _place(config: Config, world: "World") -> Path:
    """Give every rank the same run folder, and the same one again after a restart.

    Returns the `run.dir` that resumes this launch, which for a sweep holds all of its jobs.
    """
    fresh = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}-{uuid.uuid4().hex[:4]}"
    folder = Path(config.run.dir or world.remembered("run.dir", f"runs/{fresh}"))
    config.run.dir = str(folder)
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        config.tracker.group = config.tracker.group or folder.name
        config.run.dir = str(folder / str(HydraConfig.get().job.num))
    return folder
