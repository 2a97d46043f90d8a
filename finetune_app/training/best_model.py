"""The best model of a training that has ended: its predictions, and a last fit of its head."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from finetune_app.core.errors import TrainingError
from finetune_app.data.samples import TEST, TRAIN, VALIDATION
from finetune_app.tasks.predictions import Predictions
from finetune_app.training.evaluator import SplitInputs
from finetune_app.training.head_fit import fit_head, sample_positions
from finetune_app.training.schedule import PhaseRecord
from finetune_app.training.trainer import Trainer

_ALWAYS_CACHED_IMAGES = 2000


class BestModel:
    """It replaces the live weights, so it comes after the last checkpoint. All ranks call it.

    `positions` count within a split.
    """

    def __init__(self, trainer: Trainer) -> None:
        progress = trainer.progress
        if not progress.best:
            raise TrainingError("No validation had a finite loss, so there is no model to keep.")
        self._parts = trainer.parts
        self._state = trainer.state
        self._evaluator = trainer.parts.evaluator
        self.dataset = self._evaluator.dataset
        self.task = self._evaluator.task
        self.gone = self._evaluator.gone
        self.world = self._evaluator.world
        self.step = progress.best.step
        self.feature_layer = self._evaluator.head_layer  # its inputs are the features

        phase_index = progress.phase_of(self.step)
        self._phase = progress.phases[phase_index]
        self.first_phase = progress.phases[0]
        is_solved = trainer.schedule.phases[phase_index].solves
        self.has_fitted_head = is_solved or progress.best.has_new_head  # not one trained by steps
        self.is_only_a_fitted_head = phase_index == 0 and self._phase.steps == 1

    def reduced(self, split: str) -> Predictions:
        """Enough to score the whole split."""
        stored = self._state.best_validation
        if split == VALIDATION and stored is not None:
            return self._evaluator.validation_with(reduced=stored)
        return self._evaluator.reduced(self._load(split))

    def logits(self, split: str, positions: np.ndarray) -> Predictions:
        return self._evaluator.logits(self._load(split), positions)

    def logits_and_features(self, split: str, positions: np.ndarray) -> Predictions:
        return self._evaluator.logits_and_features(self._load(split), positions, self.feature_layer)

    @cached_property
    def training_features(self) -> Predictions:
        """Of the images that a head is fitted to. A fit may have left them."""
        stored = self._state.best_features
        if stored and self._parts.dataset is self.dataset:  # a student's fit has other images
            return stored
        positions = sample_positions(len(self.dataset.splits[TRAIN]))
        return self._evaluator.features(self._load(TRAIN), positions, self.feature_layer)

    def gone_validation(self) -> list[Predictions]:
        if self.gone:
            self._parts.engine.load(self._state.best_weights)
        return self._evaluator.gone_validation()

    def pretrained_features(self, split: str, positions: np.ndarray) -> Predictions:
        """Under the starting weights, which have seen no label."""
        self._parts.engine.load({})
        # Scoring has left the test images in the cache at the best phase's cut.
        phase = self._phase if split == TEST else self.first_phase
        return self._evaluator.features(self._inputs(split, phase), positions, self.feature_layer)

    def replace_head(self) -> None:
        """Put a fitted head in place of a trained one, and score the validation images anew."""
        self._fit_head([TRAIN])
        self._state.best_validation = self._evaluator.validate(self._load(VALIDATION)).reduced

    def refit(self) -> None:
        """Fit the head on the validation images too. `reduced` keeps their held-out scores."""
        self._fit_head([TRAIN, VALIDATION])

    def _fit_head(self, splits: Sequence[str]) -> None:
        engine = self._parts.engine
        engine.load(self._state.best_weights)
        inputs = [self._inputs(split, self._phase) for split in splits]
        fitted = fit_head(self._evaluator, self._parts.backbone, inputs, self._state.best_features)
        self._state.best_features = fitted.features
        self._state.best_weights = engine.snapshot()

    def _load(self, split: str) -> SplitInputs:
        self._parts.engine.load(self._state.best_weights)
        return self._inputs(split, self._phase)

    def _inputs(self, split: str, phase: PhaseRecord) -> SplitInputs:
        """What that phase has cached, or else the plain images."""
        sizes = {name: len(members) for name, members in self.dataset.assigned.items()}
        # No plan counts the test split. With few labels it may be the largest, and still small.
        has_room = sizes[split] <= max(sizes[TRAIN], sizes[VALIDATION], _ALWAYS_CACHED_IMAGES)
        cut = self._parts.trunk_planner.cut(phase.trunk) if phase.trunk and has_room else None
        trunk = self._parts.trunk
        if cut:
            read = trunk.reader(cut, split, view=0 if split == TRAIN else None)
            if read:
                return SplitInputs(split, read, cut)
        return SplitInputs(split, trunk.views.reader(split), None)
