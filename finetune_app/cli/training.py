"""The Hydra entry behind train.py and `-m finetune_app`."""

import gc
import os
import signal
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from finetune_app import terminal
from finetune_app.cli.composing import CONF, explaining_config_errors, to_config
from finetune_app.cli.overrides import quote_overrides
from finetune_app.config import Config
from finetune_app.errors import Interrupted, UserError, explain

if TYPE_CHECKING:
    from finetune_app.world import World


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
            # Collecting garbage while torch and timm load costs a quarter of their import time.
            gc.disable()
            import timm  # noqa: F401

            from finetune_app.launch import join_world
            from finetune_app.run.train import run_training

            gc.freeze()
            gc.enable()
            self._world = self._world or join_world()
            _place(config, self._world)
            run_training(config, self._world)
        except Interrupted:
            sys.exit(128 + ((self._world and self._world.stop_signal) or signal.SIGTERM))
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


def _place(config: Config, world: "World") -> None:
    """Give every rank the same run folder, and the same one again after a restart."""
    fresh = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}-{uuid.uuid4().hex[:4]}"
    folder = Path(config.run.dir or world.remembered("run.dir", f"runs/{fresh}"))
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        config.tracker.group = config.tracker.group or folder.name
        folder /= str(HydraConfig.get().job.num)
    config.run.dir = str(folder)
