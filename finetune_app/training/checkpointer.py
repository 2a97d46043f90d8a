"""Put a run's state and its best model on disk, when they are due."""

import time
from collections.abc import Callable

import torch

from finetune_app.checkpoint.contents import save_checkpoint
from finetune_app.checkpoint.state import OptimizerState, RunState
from finetune_app.checkpoint.store import CheckpointStore
from finetune_app.config import CheckpointConfig
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import Tensors
from finetune_app.models.mapped import OnDisk
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.runtime.world import World
from finetune_app.thaw.progress import Best
from finetune_app.tracking.recorder import Recorder


class Checkpointer:
    """Saves checkpoints, and hands each new best model to any `write_model` on rank 0."""

    def __init__(
        self,
        config: CheckpointConfig,
        folder: RunFolder,
        engine: Engine,
        state: RunState,
        recorder: Recorder,
        write_model: Callable[[Tensors, bool], None] | None,
        world: World,
    ) -> None:
        self._config, self._engine, self._state = config, engine, state
        self._recorder, self._write_model, self._world = recorder, write_model, world
        self._folder, self._store = folder, CheckpointStore(folder.checkpoints, config.keep)
        self._saved_step, self._saved_at = state.progress.step, time.monotonic()
        self._published: Best | None = None

    def is_overdue(self) -> bool:
        """By this rank's clock, so the ranks must agree before they act on it."""
        return time.monotonic() - self._saved_at > self._config.every_minutes * 60

    def is_due_at(self, step: int) -> bool:
        return step % self._config.every_steps == 0

    def save(self, optimizer: OptimizerState) -> None:
        state, step = self._state, self._state.progress.step
        if step != self._saved_step:  # any checkpoint of a step leads to the same future
            events = self._recorder.count
            save_checkpoint(self._store, self._engine, state, optimizer, events, self._world)
            self._recorder.record("checkpoint", step)
            self._saved_step, self._saved_at = step, time.monotonic()
        self.publish_best()

    def publish_best(self, final: bool = False) -> None:
        write = self._write_model
        if not write or (self._state.progress.best is self._published and not final):
            return
        weights = self._whole(self._state.best_weights)
        names = self._engine.state_names.items()
        self._world.on_main(lambda: write({k: weights[n] for k, n in names}, final))
        self._published = self._state.progress.best

    def _whole(self, own: Tensors) -> Tensors:
        """On rank 0, every tensor of the model: gathered into a file, or from the start's."""
        engine = self._engine
        whole = engine.start | own
        if engine.shards.shard_size > 1:
            names = [name for name in engine.start if name in own]
            gathered = {}
            if self._world.is_main:
                with OnDisk(self._folder.checkpoints):
                    gathered = {name: torch.empty_like(engine.start[name]) for name in names}
            for name in names:
                engine.shards.gather(name, own[name], gathered.get(name))
            whole |= gathered
        return whole
