"""Keep the run's model/ folder at the best model so far, so that a run may stop at any time."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from finetune_app.core.migrate import drop_first_model
from finetune_app.core.run_folder import RunFolder
from finetune_app.data.copies import Seen
from finetune_app.data.samples import SPLITS, TRAIN, VALIDATION
from finetune_app.data.sources.label_file import images_root
from finetune_app.engines.shards import Tensors
from finetune_app.models.for_updates import History, StoredFeatures
from finetune_app.models.mapped import OnDisk
from finetune_app.models.model_folder import write_model
from finetune_app.models.novelty import Novelty
from finetune_app.models.origin import CONFIG, read_origin
from finetune_app.run.plan import Plan
from finetune_app.run.update import data_settings
from finetune_app.tasks.predictions import calibrate
from finetune_app.tasks.registry import stored_task
from finetune_app.tasks.task import Task
from finetune_app.training.head_fit import sample_positions
from finetune_app.training.schedule import Best
from finetune_app.training.trainer import Trainer


class ModelWriter:
    """All ranks call it, since it gathers their shards. Rank 0 writes."""

    def __init__(self, plan: Plan, trainer: Trainer, folder: RunFolder) -> None:
        self._plan = plan
        self._parts = trainer.parts
        self._state = trainer.state
        self._folder = folder
        self._fits_head = any(p.solves or p.refits_head for p in trainer.schedule.phases)
        self._written: Best | None = None
        self._seen: tuple[object, Seen] | None = None  # the latest record, and what it is of

    def write_if_new(self) -> None:
        """While the run trains."""
        if self._state.progress.best is self._written:
            return
        weights = self._gather_best_weights()
        self._parts.world.on_main(lambda: drop_first_model(self._folder))
        self._parts.world.on_main(lambda: self._write(weights, self._provisional_task(), {}, False))
        self._written = self._state.progress.best

    def write_final(
        self, novelty: Novelty | None, features: StoredFeatures | None, refitted: bool
    ) -> None:
        """Once the plan's task has been calibrated."""
        weights = self._gather_best_weights()
        task = self._plan.task
        arrays = novelty.to_arrays() if novelty else {}
        self._parts.world.on_main(lambda: self._write(weights, task, arrays, refitted))
        if features:  # only rank 0 has them
            features.save(self._folder.model)

    def _gather_best_weights(self) -> Tensors:
        """On rank 0, every tensor of the model: mapped from start/, or gathered into a file."""
        engine = self._parts.engine
        shards = self._state.best_weights
        weights = engine.start | shards
        if engine.shards.shard_size == 1:
            return weights
        names = [name for name in engine.start if name in shards]
        gathered = {}
        if self._parts.world.is_main:
            with OnDisk(self._folder.checkpoints):
                gathered = {name: torch.empty_like(engine.start[name]) for name in names}
        for name in names:
            engine.shards.gather(name, shards[name], gathered.get(name))
        return weights | gathered

    def _provisional_task(self) -> Task:
        """A copy of the task, calibrated as well as is known without another pass."""
        dataset = self._plan.dataset
        task = copy.copy(self._plan.task)
        logits = self._state.best_validation
        if task.keeps_logits and logits is not None:
            calibrate(task, self._parts.evaluator.validation_with(logits=logits))
        elif not task.keeps_logits and (self._folder.model / CONFIG).exists():
            # The temperature of a run that had finished, and now goes on.
            task.scale = stored_task(read_origin(self._folder.model).task, dataset.classes).scale
        return task

    def _write(self, weights: Tensors, task: Task, novelty: dict[str, Any], refitted: bool) -> None:
        backbone = self._parts.backbone
        dataset = self._plan.dataset
        data = self._plan.config.data
        state_dict = {key: weights[name] for key, name in self._parts.engine.state_names.items()}
        exported, task_record = task.export(state_dict, backbone.output_layers)
        seen: dict[str, Any] = {**self._seen_so_far(refitted).to_arrays(), **novelty}
        seen |= self._history().to_arrays()
        seen["root"] = data.root or "."
        seen["absolute_root"] = images_root(data)
        write_model(
            self._folder.model,
            exported,
            backbone.architecture,
            dataset.preprocessing,
            dataset.classes,
            task_record,
            seen,
        )

    def _history(self) -> History:
        config = self._plan.config
        dataset = self._plan.dataset
        history = History(data_settings(config.data, dataset.classes), config.augment.flip)
        if dataset.checks:  # else the files have not all been read
            marks = dataset.checks.content_digests
            validation = dataset.splits[VALIDATION]
            history = replace(
                history,
                marks=np.union1d(marks[dataset.splits[TRAIN]], marks[validation]),
                held_out_marks=marks[validation[~dataset.relations.was_learned[validation]]],
            )
        return self._plan.update.history_with(history) if self._plan.update else history

    def _seen_so_far(self, refitted: bool) -> Seen:
        """A run without a full pass over its images may end before it has met them all."""
        parts = self._parts
        steps = self._state.progress.step
        has_met_all = (
            not parts.dataset.is_lazy
            or steps >= parts.sampler.steps_per_epoch
            or parts.backbone.head_has_own_fit
        )
        key = (has_met_all, 0 if has_met_all else steps, refitted)
        if self._seen and self._seen[0] == key:  # making one may read many files
            return self._seen[1]

        learned = parts.dataset.splits[TRAIN]
        if not has_met_all:
            positions = np.unique(parts.sampler.drawn_in(steps))
            if self._fits_head or refitted:
                positions = np.union1d(positions, sample_positions(len(learned)))
            learned = learned[positions]
        splits = self._plan.dataset.splits
        if refitted:
            learned = np.concatenate([learned, splits[VALIDATION]])
        labelled = np.concatenate([splits[split] for split in SPLITS])
        self._seen = (key, parts.dataset.seen(learned, labelled))
        return self._seen[1]
