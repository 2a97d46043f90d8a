"""The best model of a run that has ended, for the results and the review of its labels."""

from dataclasses import dataclass

import numpy as np
import torch

from finetune_app.data.samples import TEST, TRAIN, VALIDATION
from finetune_app.models.heads.patches import PatchHead
from finetune_app.models.network import Cut
from finetune_app.train.checkpoint import RunState
from finetune_app.train.evaluator import Evaluator
from finetune_app.train.head_fit import load_fitted_head, load_fitted_patches, rows_to_fit
from finetune_app.train.schedule import PhaseRecord, TrunkPlan
from finetune_app.train.trunk_cache import Reader, TrunkCache
from finetune_app.train.trunk_plan import CutFinder

_ALWAYS_CACHED = 2000  # images


@dataclass(frozen=True)
class BestModel:
    """Replaces the live weights, so it comes after the last checkpoint. All ranks call it."""

    state: RunState
    evaluator: Evaluator
    trunk: TrunkCache
    cuts: CutFinder
    head: str  # the layer whose inputs are the features
    has_fitted_head: bool  # and not one that steps have trained

    def table(self, split: str) -> torch.Tensor:
        """The task's row for each image."""
        if split == VALIDATION and self.state.best_table is not None:
            return self.state.best_table
        return self.evaluator.table(split, *self._best_inputs(split))

    def logits(self, split: str, positions: np.ndarray | None = None) -> torch.Tensor:
        return self.evaluator.logits(split, *self._best_inputs(split), positions)

    def outputs(self, split: str, positions: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits, and the head's inputs."""
        return self.evaluator.outputs(split, *self._best_inputs(split), self.head, positions)

    def features(self, split: str, positions: np.ndarray | None = None) -> torch.Tensor:
        """The head's inputs under the starting weights, which have seen no label."""
        self.evaluator.engine.load({})
        # Scoring has left the test images at the best phase's cut.
        phase = self._best_phase() if split == TEST else self.state.progress.phases[0]
        inputs = self._inputs(split, phase.trunk)
        return self.evaluator.features(split, *inputs, self.head, positions)

    @property
    def is_fitted_head(self) -> bool:
        phase = self._best_phase()
        return phase is self.state.progress.phases[0] and phase.steps == 1

    def replace_head(self) -> None:
        """Put a fitted head in place of a trained one, and score the validation images anew."""
        self._fit_head([TRAIN])
        self.state.best_table = self.evaluator.table(VALIDATION, *self._best_inputs(VALIDATION))

    def refit(self) -> None:
        """Fit the head again, on the validation images too. `table` keeps their honest scores."""
        self._fit_head([TRAIN, VALIDATION])
        self.state.refitted = True

    def _fit_head(self, splits: list[str]) -> None:
        evaluator, dataset = self.evaluator, self.evaluator.dataset
        evaluator.engine.load(self.state.best_weights)
        inputs = [(s, *self._inputs(s, self._best_phase().trunk)) for s in splits]
        if isinstance(evaluator.engine.modules[self.head], PatchHead):
            load_fitted_patches(evaluator, inputs)
        else:
            features, members = [], []
            for split, read, cut in inputs:
                positions = rows_to_fit(len(dataset.splits[split]))
                known = self.state.best_features if split == TRAIN else None
                if known is None:
                    known = evaluator.features(split, read, cut, self.head, positions)
                features.append(known)
                members.append(dataset.splits[split][positions])
            load_fitted_head(evaluator, torch.cat(features), np.concatenate(members), self.head)
            self.state.best_features = features[0]
        self.state.best_weights = evaluator.engine.snapshot()

    def _best_phase(self) -> PhaseRecord:
        progress = self.state.progress
        assert progress.best
        return progress.phases[progress.phase_of(progress.best.step)]

    def _best_inputs(self, split: str) -> tuple[Reader, Cut | None]:
        self.evaluator.engine.load(self.state.best_weights)
        return self._inputs(split, self._best_phase().trunk)

    def _inputs(self, split: str, plan: TrunkPlan | None) -> tuple[Reader, Cut | None]:
        """What a phase with that plan has cached, or else the plain images."""
        sizes = {name: len(members) for name, members in self.evaluator.dataset.assigned.items()}
        # No plan counts the test split. With few labels it may be the largest, and still small.
        has_room = sizes[split] <= max(sizes[TRAIN], sizes[VALIDATION], _ALWAYS_CACHED)
        cut = self.cuts.deepest(plan.cached_stages if plan and has_room else 0)
        view = 0 if split == TRAIN else None
        if isinstance(cut, Cut) and (read := self.trunk.reader(cut, split, view)):
            return read, cut
        return self.trunk.views.reader(split), None
