"""Put a run's state and its best model on disk."""

import time

from finetune_app.checkpoint.store import CheckpointStore
from finetune_app.models.model_folder import write_model
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.thaw.progress import Best
from finetune_app.tracking.recorder import Recorder
from finetune_app.training.checkpoint import save_checkpoint
from finetune_app.training.job import Job
from finetune_app.training.state import State


class Saver:
    def __init__(self, job: Job, state: State, folder: RunFolder, recorder: Recorder) -> None:
        self._job, self._state, self._folder, self._recorder = job, state, folder, recorder
        self._shelf = CheckpointStore(folder.checkpoints, job.config.checkpoint.keep)
        self._saved_step, self._saved_at = state.progress.step, time.monotonic()
        self._published: Best | None = None

    def is_overdue(self) -> bool:
        """By this rank's clock, so the ranks must agree before they act on it."""
        return time.monotonic() - self._saved_at > self._job.config.checkpoint.every_minutes * 60

    def save(self) -> None:
        step = self._state.progress.step
        if step != self._saved_step:  # any checkpoint of a step leads to the same future
            save_checkpoint(self._job, self._state, self._shelf, self._recorder.count)
            self._recorder.record("checkpoint", step)
            self._saved_step, self._saved_at = step, time.monotonic()
        self.publish_best()

    def publish_best(self) -> None:
        state, job = self._state, self._job
        if state.progress.best is self._published:
            return
        shards = state.engine.shards
        whole = shards.assemble({name: state.best_weights[name] for name in shards.by_name})

        def write() -> None:
            weights = state.best_weights | whole
            tensors = {key: weights[name] for key, name in state.engine.state_names.items()}
            write_model(self._folder.model, tensors, job.backbone, job.dataset.classes)

        job.world.on_main(write)
        self._published = state.progress.best
