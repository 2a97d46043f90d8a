"""What all phases of one training share, and the step, the feed and the audit built from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from finetune_app.core.config import TrainConfig
from finetune_app.core.world import World
from finetune_app.data.batches import Sampler
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import Tensors
from finetune_app.models.backbone import Backbone
from finetune_app.models.network import Cut
from finetune_app.models.probe import eval_mode_modules
from finetune_app.tasks.ridge import MIN_VALIDATION_IMAGES
from finetune_app.tasks.task import Task
from finetune_app.training.audit import Audit
from finetune_app.training.evaluator import Evaluator, SplitInputs
from finetune_app.training.head_fit import FittedHead, fit_head, soften_head
from finetune_app.training.optimizer import PhasedOptimizer
from finetune_app.training.phases import Phase
from finetune_app.training.schedule import Progress
from finetune_app.training.step import Feed, TrainStep
from finetune_app.training.trunk_cache import PhaseInputs, TrunkCache
from finetune_app.training.trunk_plan import TrunkPlanner


@dataclass(frozen=True)
class PhaseParts:
    """A real phase and a planner's trial are both built from these, and so are alike."""

    engine: Engine
    backbone: Backbone
    # What the steps learn. The evaluator has the labels and the task that scores come from.
    dataset: Dataset
    sampler: Sampler
    task: Task
    evaluator: Evaluator
    trunk: TrunkCache
    trunk_planner: TrunkPlanner
    config: TrainConfig
    precision: str
    seed: int
    world: World

    def optimizer(self) -> PhasedOptimizer:
        return PhasedOptimizer(self.engine, self.backbone.no_decay)

    def step(
        self, phase: Phase, cut: Cut | None, optimizer: PhasedOptimizer, progress: Progress
    ) -> TrainStep:
        evaluating = eval_mode_modules(
            self.engine.modules,
            self.backbone.layout.stages,
            self.backbone.probe,
            phase.trainable,
            self.config.update_batchnorm,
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

    def feed(self, inputs: PhaseInputs, first_step: int) -> Feed:
        targets = self.dataset.targets[self.dataset.splits[TRAIN]]
        return Feed(inputs, targets, self.sampler, first_step, self.config, self.seed, self.world)

    def audit(self, phase: Phase) -> Audit:
        frozen_norms_update = self.config.update_batchnorm == "all"
        return Audit(self.engine, self.backbone.probe, phase, frozen_norms_update, self.world)

    @property
    def validation_chooses_penalty(self) -> bool:
        """Of a fitted head. Otherwise held-out training images do."""
        is_large = len(self.dataset.splits[VALIDATION]) >= MIN_VALIDATION_IMAGES
        return self.dataset.has_users_validation and is_large

    def fit_head(self, inputs: PhaseInputs) -> FittedHead:
        """To what the steps would learn, and without augmentation where that is at hand."""
        evaluator = replace(self.evaluator, dataset=self.dataset, task=self.task)
        train = SplitInputs(TRAIN, inputs.plain or inputs.training(0), inputs.cut)
        validation = None
        if self.validation_chooses_penalty:
            validation = SplitInputs(VALIDATION, inputs.validation, inputs.cut)
        return fit_head(evaluator, self.backbone, [train], validation=validation)

    def leave_fitted_head(self, phase: Phase) -> None:
        """Before a phase that starts from a fitted head, and trains it on with the body."""
        layer = self.backbone.probe.head[-1]
        is_class = ~self.task.numbers
        if is_class.any() and not phase.solves and f"{layer}.weight" in phase.trainable:
            soften_head(self.engine, layer, is_class)


@contextmanager
def restoring_weights(engine: Engine) -> Iterator[None]:
    """Whatever the block loads or trains, the engine then holds what it held before."""
    trained = engine.trained.copy()
    weights = live_weights(engine)
    yield
    engine.load(weights)
    engine.trained = trained


def live_weights(engine: Engine) -> Tensors:
    """As `Engine.snapshot`, but with this rank's own buffers in place of their average."""
    return engine.snapshot() | engine.buffers.unpack(engine.buffers.packed())
