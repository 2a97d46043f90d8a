"""Build the step, the feed and the audit of a phase."""

from dataclasses import dataclass

from finetune_app.core.config import TrainConfig
from finetune_app.core.world import World
from finetune_app.data.dataset import Dataset
from finetune_app.data.sampler import Sampler
from finetune_app.data.samples import TRAIN
from finetune_app.engines.engine import Engine
from finetune_app.models.backbone import Backbone
from finetune_app.models.network import Cut
from finetune_app.models.probe import evaluating_modules
from finetune_app.tasks.task import Task
from finetune_app.train.audit import Audit
from finetune_app.train.evaluator import Evaluator
from finetune_app.train.head_fit import soften_head
from finetune_app.train.optimizer import PhasedOptimizer
from finetune_app.train.phases import Phase
from finetune_app.train.schedule import Progress
from finetune_app.train.step import Feed, TrainStep
from finetune_app.train.trunk_cache import PhaseInputs, TrunkCache
from finetune_app.train.trunk_plan import TrunkPlanner


@dataclass(frozen=True)
class PhaseParts:
    """Holds what all phases share, so that a real phase and a trial are built alike.

    The steps learn `dataset` under `task`. With a teacher these are its answers, so scores come
    from the evaluator's.
    """

    engine: Engine
    backbone: Backbone
    dataset: Dataset
    sampler: Sampler
    task: Task
    config: TrainConfig
    precision: str
    seed: int
    world: World
    trunk_planner: TrunkPlanner
    trunk: TrunkCache
    evaluator: Evaluator

    def optimizer(self) -> PhasedOptimizer:
        return PhasedOptimizer(self.engine, self.backbone.no_decay)

    def step(
        self, phase: Phase, cut: Cut | None, optimizer: PhasedOptimizer, progress: Progress
    ) -> TrainStep:
        stages, probe = self.backbone.layout.stages, self.backbone.probe
        evaluating = evaluating_modules(
            self.engine.modules, stages, probe, phase.trainable, self.config.update_batchnorm
        )
        return TrainStep(
            engine=self.engine,
            optimizer=optimizer,
            task=self.task,
            progress=progress,
            trainable=phase.trainable,
            evaluating=evaluating,
            cut=cut,
            precision=self.precision,
            clip_norm=self.config.clip_norm,
            seed=self.seed,
            world=self.world,
        )

    def leave_fitted_head(self, phase: Phase) -> None:
        """Before a phase that starts from a fitted head, and trains it on with the body."""
        layer = self.backbone.probe.head[-1]
        if not (self.task.numbers.all() or phase.solves) and f"{layer}.weight" in phase.trainable:
            soften_head(self.engine, layer, ~self.task.numbers)

    def feed(self, inputs: PhaseInputs, first_step: int) -> Feed:
        targets = self.dataset.targets[self.dataset.splits[TRAIN]]
        return Feed(inputs, targets, self.sampler, first_step, self.config, self.seed, self.world)

    def audit(self, phase: Phase) -> Audit:
        frozen_norms_update = self.config.update_batchnorm == "all"
        return Audit(self.engine, self.backbone.probe, phase, frozen_norms_update, self.world)
